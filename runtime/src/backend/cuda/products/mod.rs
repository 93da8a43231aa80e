//! Choosing how to run each matrix product.
//!
//! The choice depends on the problem alone, never on timing or on what ran before, so that results
//! repeat bit for bit whether a step is launched, replayed or resumed.

mod split;

use std::sync::Arc;

use rustc_hash::FxHashMap;

use self::split::Split;
use super::{
    card::Card,
    commands::{Commands, address},
    cublaslt::{Algorithm, Described, Handle, Operands, Problem},
    kernels,
};
use crate::{
    backend::Call,
    error::{Error, ErrorKind, Result},
    kernel::{Matmul, Role, Rounding},
};

/// Past this many entries, a table starts again.
const MAX_ENTRIES: usize = 4096;

/// The workspace that the library may use for any product.
const BOOKKEEPING: usize = 64 << 10;

type Prepared = Arc<(Described, Algorithm)>;

/// By problem and bytes of workspace.
type Table<T> = FxHashMap<(Problem, usize), Option<T>>;

pub(super) struct Products {
    handle: Arc<Handle>,
    /// By [`typical`] problem.
    suggested: Table<Algorithm>,
    prepared: Table<Prepared>,
    /// The last product for which the library had no algorithm.
    pub unserved: Option<Problem>,
}

fn problem(product: &Matmul, call: &Call) -> Problem {
    let mut product = *product;
    (product.a.offset, product.b.offset) = (0, 0);
    // Only op by op are such factors left in bf16.
    if product.takes_fp8() && call.inputs[0].dtype.is_float() {
        product.rounding = Rounding::None;
    }
    Problem {
        product,
        factors: call.inputs[0].dtype,
        result: call.outputs[0].dtype,
    }
}

/// The problem that stands for all with about as many rows. Asking the library for an algorithm
/// costs several launches' time, and batches of varying length bring new row counts every step.
fn typical(mut problem: Problem) -> Problem {
    const KEPT_BITS: u32 = 3;
    const FEW_ROWS: usize = 16;
    let product = &mut problem.product;
    // Only a size that is no matrix's row length or batch stride leaves alignment as it is.
    let rows = match (product.batch, product.a.transposed, product.b.transposed) {
        (1, false, _) => &mut product.m,
        (1, true, false) => &mut product.k,
        _ => return problem,
    };
    if *rows > FEW_ROWS {
        *rows = rows.next_multiple_of(1 << (rows.ilog2() + 1 - KEPT_BITS));
    }
    problem
}

/// Room for the library's bookkeeping, and for partial sums if the inner size is worth splitting.
fn workspace_for(card: &Card, problem: Problem) -> usize {
    if let Some(split) = Split::of(card, &problem) {
        return BOOKKEEPING + split.bytes(&problem).iter().sum::<usize>();
    }
    let Matmul { batch, m, n, k, .. } = typical(problem).product;
    let splits = if k < 512 { 0 } else { k / 128 };
    let partial = batch * m * n * problem.result.accumulator().size();
    let most = if card.arch >= 90 { 32 << 20 } else { 4 << 20 };
    let sums = partial.saturating_mul(splits).min(most - BOOKKEEPING);
    (BOOKKEEPING + sums).next_multiple_of(256)
}

pub(super) fn workspace(card: &Card, product: &Matmul, call: &Call) -> usize {
    workspace_for(card, problem(product, call))
}

fn remember<T>(table: &mut Table<T>, key: (Problem, usize), value: Option<T>) {
    if table.len() >= MAX_ENTRIES {
        table.clear();
    }
    table.insert(key, value);
}

impl Products {
    pub fn new(handle: Handle) -> Products {
        Products {
            handle: Arc::new(handle),
            suggested: FxHashMap::default(),
            prepared: FxHashMap::default(),
            unserved: None,
        }
    }

    pub fn plan(&mut self, plan: &mut Commands, product: &Matmul, call: &Call) -> Result<()> {
        let mut problem = problem(product, call);
        let workspace_bytes = workspace_for(&plan.card, problem);
        let address = |role| address(call.input(role));
        let [a, b] = kernels::matmul::factor_addresses(product, call);
        let mut operands = Operands {
            a,
            b,
            bias: address(Role::Bias),
            addend: address(Role::Addend),
            out: call.outputs[0].address,
            workspace: plan.scratch(workspace_bytes),
            workspace_bytes,
        };
        // Other sizes may need it, and must not wait for the compiler.
        plan.preload(kernels::matmul::sum_entry(problem.result));
        if let Some(split) = Split::of(&plan.card, &problem)
            && let Some(partials) = self.plan_pieces(plan, &problem, split, operands)?
        {
            kernels::matmul::sum_pieces(plan, call, partials, split.count, product.n);
            return Ok(());
        }
        let mut prepared = self.prepare(problem, workspace_bytes)?;
        if prepared.is_none() && problem.product.takes_fp8() {
            let message = format!(
                "cuBLASLt has no fp8 product for {problem:?}. Use `Precision::Bf16`, or a later cuBLASLt"
            );
            return Err(Error::new(ErrorKind::Device, message));
        }
        if prepared.is_none() && product.bias {
            (problem.product.bias, problem.product.addend) = (false, true);
            prepared = self.prepare(problem, workspace_bytes)?;
            if prepared.is_some() {
                // An empty product leaves the bias and the addend in the output, to be added to.
                kernels::matmul::plan(plan, &Matmul { k: 0, ..*product }, call);
                operands.addend = operands.out;
            }
        }
        let Some(prepared) = prepared else {
            kernels::matmul::plan(plan, product, call);
            return Ok(());
        };
        self.multiply(plan, prepared, operands);
        Ok(())
    }

    /// Gives where the results of the pieces will be, and those of what is left or null. If the
    /// library has no algorithm, it plans nothing.
    fn plan_pieces(
        &mut self,
        plan: &mut Commands,
        whole: &Problem,
        split: Split,
        at: Operands,
    ) -> Result<Option<[u64; 2]>> {
        let (pieces, rest) = split.problems(whole);
        let pieces = self.prepare(pieces, BOOKKEEPING)?;
        let rest = rest
            .map(|rest| self.prepare(rest, BOOKKEEPING))
            .transpose()?;
        let (Some(pieces), None | Some(Some(_))) = (pieces, &rest) else {
            return Ok(None);
        };
        let at = Operands {
            out: at.workspace + BOOKKEEPING as u64,
            workspace_bytes: BOOKKEEPING,
            ..at
        };
        self.multiply(plan, pieces, at);
        let Some(rest) = rest.flatten() else {
            return Ok(Some([at.out, 0]));
        };
        let passed = |stride| (split.count * stride * whole.factors.size()) as u64;
        let [a, b] = split.strides(&whole.product).map(passed);
        let after = Operands {
            a: at.a + a,
            b: at.b + b,
            out: at.out + split.bytes(whole)[0] as u64,
            ..at
        };
        self.multiply(plan, rest, after);
        Ok(Some([at.out, after.out]))
    }

    fn multiply(&self, plan: &mut Commands, prepared: Prepared, operands: Operands) {
        let handle = self.handle.clone();
        // SAFETY: a plan is issued only on the terms of `Backend::launch`, one at a time.
        plan.enqueue(move |_| unsafe { handle.multiply(&prepared.0, &prepared.1, &operands) });
    }

    fn prepare(&mut self, problem: Problem, workspace: usize) -> Result<Option<Prepared>> {
        let Matmul { batch, m, n, k, .. } = problem.product;
        let served = 1..=i32::MAX as usize;
        if ![batch, m, n, k].iter().all(|size| served.contains(size))
            || !self.handle.is_trusted_with(&problem.product)
        {
            return Ok(None);
        }
        if let Some(prepared) = self.prepared.get(&(problem, workspace)) {
            return Ok(prepared.clone());
        }
        let (handle, typical) = (&self.handle, typical(problem));
        let shared = match self.suggested.get(&(typical, workspace)) {
            Some(algorithm) => *algorithm,
            None => {
                let algorithm = handle.suggest(&handle.describe(typical)?, workspace)?;
                remember(&mut self.suggested, (typical, workspace), algorithm);
                algorithm
            }
        };
        let described = handle.describe(problem)?;
        let algorithm = match shared {
            _ if typical == problem => shared,
            Some(algorithm) if handle.accepts(&described, &algorithm, workspace) => shared,
            _ => handle.suggest(&described, workspace)?,
        };
        if algorithm.is_none() {
            self.unserved = Some(problem);
        }
        let prepared = algorithm.map(|algorithm| Arc::new((described, algorithm)));
        remember(&mut self.prepared, (problem, workspace), prepared.clone());
        Ok(prepared)
    }
}
