//! The one kernel that updates many parameters in place, with a map for each.

use std::sync::Arc;

use smallvec::smallvec;

use super::{
    code::{Code, from, only},
    template::Template,
};
use crate::{
    autodiff::{Expr, TO_NEIGHBOUR, round_at_random},
    dtype::{DType, Literal},
    engine::Written,
    graph::ValueRef,
    kernel::{Access, Domain, Fused, Instruction, Kernel, Op, Reuse, Scalar, When},
    optim::updater::Target,
    shape::Meta,
};

/// Beside parameters that have bf16 copies, the rest write copies that nothing reads, if they have no
/// more elements than this in all. Their maps then have the same code, which saves a launch.
const MAX_PADDING: usize = 1 << 20;

/// All that decides one parameter's map.
#[derive(Clone, Copy, PartialEq)]
struct Form {
    position: usize,
    dtype: DType,
    /// Of the gradient.
    len: usize,
    is_mirrored: bool,
    rows: Option<RowsForm>,
}

#[derive(Clone, Copy, PartialEq)]
struct RowsForm {
    count: usize,
    width: usize,
    is_picked: bool,
    is_masked: bool,
}

impl Form {
    fn of(target: &Target, state: &[Written]) -> Self {
        let weight = &state[target.state.start];
        Form {
            position: target.position,
            dtype: weight.value.dtype(),
            len: target.gradient.numel(),
            is_mirrored: weight.mirror.is_some(),
            rows: target.rows.as_ref().map(|rows| RowsForm {
                count: weight.value.shape()[0],
                width: target.gradient.shape()[1],
                is_picked: rows.indices.is_some(),
                is_masked: rows.used.is_some(),
            }),
        }
    }
}

/// After the coefficients, and the keys and the number by which any bf16 weights are rounded, each parameter's inputs are its gradient; its weight, moments and mirror,
/// which are also its outputs; for picked rows, their indices and their old weights and moments;
/// and for masked rows, which are used.
pub(super) struct Batch {
    forms: Vec<Form>,
    stored: DType,
    fused: Arc<Fused>,
    /// The elements of the last output, which takes the copies that nothing reads.
    padding: usize,
}

fn strided(strides: [usize; 2]) -> Access {
    let mut access = only(0);
    access.strides[..2].copy_from_slice(&strides.map(|stride| stride as isize));
    access
}

fn rounds(forms: &[Form]) -> bool {
    forms.iter().any(|form| form.dtype == DType::Bf16)
}

impl Batch {
    pub fn fits(&self, targets: &[Target], state: &[Written], stored: DType) -> bool {
        let forms = targets.iter().map(|target| Form::of(target, state));
        self.stored == stored && forms.eq(self.forms.iter().copied())
    }

    pub fn new(template: &Template, targets: &[Target], state: &[Written], stored: DType) -> Self {
        let forms = Vec::from_iter(targets.iter().map(|target| Form::of(target, state)));
        let mirrors = forms.iter().filter(|form| form.is_mirrored).count();
        let unread = forms.len() * template.results() + mirrors;
        let bare = forms.iter().filter(|form| !form.is_mirrored);
        let pads = mirrors > 0
            && forms.iter().all(|form| form.rows.is_none())
            && bare.map(|form| form.len).sum::<usize>() <= MAX_PADDING;
        let (mut inputs, mut outputs) = (vec![Reuse::None; if rounds(&forms) { 3 } else { 1 }], 0);
        let (mut maps, mut padding) = (Vec::with_capacity(forms.len()), 0);
        for form in &forms {
            let (mut code, first_output) = (Code::default(), outputs);
            let mut input = |reuse| {
                inputs.push(reuse);
                inputs.len() - 1
            };
            let gradient = input(Reuse::None);
            outputs += template.results() + usize::from(form.is_mirrored);
            let written = (first_output..outputs).map(|output| input(Reuse::InPlace(output)));
            let mut sources = Vec::from_iter(written);
            sources.truncate(template.results());
            let (mut domain, mut at) = (Domain::flat(form.len), from(0));
            if let Some(RowsForm { width, .. }) = form.rows {
                (domain.sizes, at) = (smallvec![form.len / width, width], strided([width, 1]));
            }
            let (mut to, mut index) = (at.clone(), None);
            if let Some(rows) = form.rows.filter(|rows| rows.is_picked) {
                let picked = code.load(input(Reuse::None), DType::I64, strided([1, 0]));
                // Gathering the old rows has checked these, so the fault is never raised here.
                let (bound, tag) = (rows.count, 0);
                let check = Instruction::new(Op::Checked { bound, tag }, DType::I64, &[picked]);
                (to, index) = (strided([0, 1]), Some(code.emit(check)));
                to.index_stride = rows.width as isize;
                sources.fill_with(|| input(Reuse::None));
            }
            let operands = [gradient].into_iter().chain(sources);
            let wide = form.dtype.accumulator();
            let old = Vec::from_iter(operands.enumerate().map(|(place, x)| {
                let loaded = code.load(x, if place == 1 { form.dtype } else { wide }, at.clone());
                code.cast(loaded, wide)
            }));
            let mut new = template.apply(&mut code, form.position, stored, old.clone());
            if form.rows.is_some_and(|rows| rows.is_masked) {
                let is_used = code.load(input(Reuse::None), DType::Bool, strided([1, 0]));
                for (new, old) in new.iter_mut().zip(&old[1..]) {
                    *new = code.scalar(Scalar::Select, wide, &[is_used, *new, *old]);
                }
            }
            if form.dtype == DType::Bf16 {
                let key = code.load(1, DType::I64, only(form.position));
                let args = Vec::from_iter([key].into_iter().chain(index));
                let draw =
                    code.emit(Instruction::new(Op::Uniform, wide, &args).through(to.clone()));
                let operands = [new[0], draw, code.load(2, wide, only(0))];
                new[0] = round_at_random(operands, |scalar, dtype, args| {
                    code.scalar(scalar, dtype, args)
                });
            }
            let is_padded = pads && !form.is_mirrored && form.len > 0;
            let rounded = (form.is_mirrored || is_padded).then(|| code.cast(new[0], DType::Bf16));
            for (output, value) in (first_output..outputs).zip(new.into_iter().chain(rounded)) {
                let args = Vec::from_iter([value].into_iter().chain(index));
                code.store(output, &args, to.clone());
            }
            if let Some(rounded) = rounded.filter(|_| is_padded) {
                code.store(unread, &[rounded], from(padding));
                padding += form.len.next_multiple_of(8);
            }
            maps.push(code.over(domain));
        }
        let fused = Fused {
            maps,
            inputs,
            outputs: outputs + usize::from(padding > 0),
            when: When::UnlessCancelled,
            prepared: Default::default(),
        };
        Batch {
            forms,
            stored,
            fused: Arc::new(fused),
            padding,
        }
    }

    /// Replaces the targets' part of `state` by its next version.
    pub fn record<'r>(
        &self,
        coefficients: Expr<'r>,
        keys: Option<Expr<'r>>,
        targets: &[Target<'r>],
        state: &mut [Written<'r>],
    ) {
        let mut inputs = Vec::with_capacity(self.fused.inputs.len());
        let mut outputs = Vec::with_capacity(self.fused.outputs);
        let operand = |expr: &Expr| expr.node.operand();
        inputs.push(operand(&coefficients));
        if let Some(keys) = keys.filter(|_| rounds(&self.forms)) {
            inputs.extend(
                [
                    keys,
                    keys.recorder
                        .number(Literal::Float(TO_NEIGHBOUR), DType::F32),
                ]
                .iter()
                .map(operand),
            );
        }
        for target in targets {
            let own = &state[target.state.clone()];
            inputs.push(operand(&target.gradient));
            let start = inputs.len();
            inputs.extend(own.iter().map(|old| operand(&old.value)));
            inputs.extend(own[0].mirror().as_ref().map(operand));
            outputs.extend_from_slice(&inputs[start..]);
            let Some(rows) = &target.rows else { continue };
            if let Some(indices) = rows.indices {
                // Repeated rows are all read before any is written, and get the same result.
                inputs.push(operand(&indices));
                let old_rows = own.iter().map(|old| old.value.index_select(0, indices));
                inputs.extend(old_rows.map(|rows| operand(&rows)));
            }
            inputs.extend(rows.used.as_ref().map(operand));
        }
        let meta = Meta::new(&[self.padding], DType::Bf16);
        outputs.extend((self.padding > 0).then_some(ValueRef { value: 0, meta }));
        let kernel = Kernel::Fused(self.fused.clone());
        let results = coefficients.recorder.launch_lists(kernel, inputs, outputs);
        let mut results = results.iter();
        for target in targets {
            let own = &mut state[target.state.clone()];
            let mut next = || *results.next().expect("each has an output");
            own.iter_mut().for_each(|old| old.value.node.value = next());
            own[0].mirror.iter_mut().for_each(|old| *old = next());
        }
    }
}
