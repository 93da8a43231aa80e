//! The one form of kernel that views, elementwise ops and reductions all compile to.

use smallvec::SmallVec;

use super::{Access, Domain, Prepared, Reduction, Reuse, Scalar};
use crate::dtype::DType;

/// The position of the instruction that sets it.
pub type Register = u8;

/// Maps that neither read nor overwrite what another of them writes. Those with like code share a
/// launch.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Fused {
    pub maps: Vec<Map>,
    /// What may become of each input's memory.
    pub inputs: Vec<Reuse>,
    pub outputs: usize,
    pub when: When,
    pub prepared: Prepared,
}

/// Whether a kernel runs. The outputs of one that may not are written in place, or read only by
/// kernels that run on the same terms.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum When {
    Always,
    /// It changes lasting state.
    UnlessCancelled,
    /// It takes back a change that was made early.
    IfCancelled,
}

/// A straight-line program, run once for each point of a domain.
///
/// Every operation rounds to its own type as IEEE 754 does, with no contraction into fused
/// multiply-adds, and integers wrap to their own width. The order of a sum depends on
/// [`Domain::axis`] alone. So results do not depend on which operations share a kernel.
///
/// Stores come last. No two write one element, unless through indices: then either may win. A store
/// either leads each point to its own element, or each row.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Map {
    pub domain: Domain,
    pub code: Vec<Instruction>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Instruction {
    pub op: Op,
    /// Of the result, or of what is stored.
    pub dtype: DType,
    /// The access's index, if it has one, is the last.
    pub args: SmallVec<[Register; 4]>,
    pub access: Option<Box<Access>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Op {
    Scalar(Scalar),
    /// Combines a float or i64 register over each row. All points of the row get the result.
    Reduce(Reduction),
    /// An i64 in `0..bound` stays as it is. Any other raises a fault under `tag`, and gives zero.
    Checked {
        bound: usize,
        tag: u32,
    },
    /// The element of this input that the access leads to, or zero if it leads nowhere.
    Load(u32),
    /// Writes a register to this output.
    Store(u32),
    /// The position that the access leads to, as i64.
    Position,
    /// Whether the access leads anywhere.
    Inside,
    /// An f32 in `[0, 1)` from an i64 key that all points share. Position `i` takes word `i % 4` of
    /// Philox4x32-10 with the counter `[low(i / 4), high(i / 4), 0, 0]` and the key
    /// `[low(key), high(key)]`, and scales its top 24 bits by `2^-24`.
    Uniform,
}

impl Op {
    /// The same with no size or operand, neither of which is part of compiled code.
    pub fn kind(self) -> Op {
        match self {
            Op::Checked { .. } => Op::Checked { bound: 0, tag: 0 },
            Op::Load(_) => Op::Load(0),
            Op::Store(_) => Op::Store(0),
            Op::Scalar(_) | Op::Reduce(_) | Op::Position | Op::Inside | Op::Uniform => self,
        }
    }

    /// Whether it does more than set its register.
    pub fn acts(self) -> bool {
        matches!(self, Op::Store(_) | Op::Checked { .. })
    }
}

impl Instruction {
    pub fn new(op: Op, dtype: DType, args: &[Register]) -> Self {
        Instruction {
            op,
            dtype,
            args: args.into(),
            access: None,
        }
    }

    pub fn through(self, access: Access) -> Self {
        Instruction {
            access: Some(Box::new(access)),
            ..self
        }
    }

    /// The register that its access adds.
    pub fn index(&self) -> Option<Register> {
        let is_indexed = self.access.as_ref()?.index_stride != 0;
        self.args.last().copied().filter(|_| is_indexed)
    }

    pub fn is_store(&self) -> bool {
        matches!(self.op, Op::Store(_))
    }
}

impl Map {
    pub const MAX_INSTRUCTIONS: usize = 80;

    pub fn accesses(&self) -> impl Iterator<Item = &Access> + Clone {
        self.code.iter().filter_map(|step| step.access.as_deref())
    }

    pub fn checks(&self) -> bool {
        (self.code.iter()).any(|step| matches!(step.op, Op::Checked { .. }))
    }

    /// [`Domain::split`], if it can.
    #[must_use]
    pub fn split(&mut self, dim: usize, inner: usize) -> bool {
        let can = self.domain.can_split(dim, inner, self.accesses());
        if can {
            self.domain.split(dim, inner, accesses_of(&mut self.code));
        }
        can
    }

    pub fn permute(&mut self, order: &[usize]) {
        self.domain.permute(order, accesses_of(&mut self.code));
    }

    pub fn coalesce(&mut self) {
        let mut accesses = SmallVec::<[_; 16]>::from_iter(accesses_of(&mut self.code));
        self.domain.coalesce(&mut accesses);
    }
}

fn accesses_of(code: &mut [Instruction]) -> impl Iterator<Item = &mut Access> {
    code.iter_mut()
        .filter_map(|step| step.access.as_deref_mut())
}
