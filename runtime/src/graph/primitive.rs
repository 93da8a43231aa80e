//! What recorded work can do. Compiling fuses all but [`Primitive::Kernel`] into maps.

use std::sync::Arc;

use crate::kernel::{Effect, Kernel, Lookup, Reduction, Scalar, Window};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Primitive {
    /// One elementwise operation, whose inputs broadcast to its output.
    Scalar(Scalar),
    /// Each element's row-major position, as i64.
    Positions,
    /// A one-element i64 key gives f32 values, as [`Op::Uniform`](crate::kernel::Op::Uniform) does.
    Uniform,
    /// `x` gives the elements in its window.
    Slice(Arc<Window>),
    /// `base, part` gives `base` with its window overwritten by `part`. Both have one type. With
    /// `add` they are floats, and `part` is added.
    Paste {
        window: Arc<Window>,
        add: bool,
    },
    /// `x [outer, len, inner], indices` gives `[outer, picks, inner]`.
    Gather(Lookup),
    /// `base [outer, len, inner], part [outer, picks, inner], indices` gives `base` with `part` at
    /// the indices. Where they repeat, any of their parts may be the one that is kept.
    Put(Lookup),
    /// A float or i64 `x` gives its reduction over the dimensions whose bits are set.
    Reduce(Reduction, u8),
    /// `old, new` gives `new` in the memory of `old`, unless changes are cancelled. It ignores
    /// further inputs, which make it wait for checks.
    Assign,
    /// A `Paste` or a `Put` that is made only if changes are cancelled. It too ignores further inputs.
    Restore(Box<Primitive>),
    /// Gives nothing. It keeps its input's memory from other uses, while a transfer may be reading it.
    Hold,
    Kernel(Kernel),
}

impl Primitive {
    #[inline]
    pub fn effect(&self) -> Effect {
        use Primitive::*;
        match self {
            Scalar(_) | Positions | Uniform | Slice(_) | Paste { .. } | Reduce(..) | Hold => {
                Effect::None
            }
            Gather(_) | Put(_) => Effect::Checks,
            Assign | Restore(_) => Effect::Changes,
            Kernel(kernel) => kernel.effect(),
        }
    }

    pub fn name(&self) -> &'static str {
        match self {
            Primitive::Scalar(_) | Primitive::Positions | Primitive::Uniform => "elementwise",
            Primitive::Slice(_) => "slice",
            Primitive::Paste { .. } => "paste",
            Primitive::Gather(_) => "gather",
            Primitive::Put(_) => "put",
            Primitive::Reduce(..) => "reduce",
            Primitive::Assign => "assign",
            Primitive::Restore(_) => "restore",
            Primitive::Hold => "hold",
            Primitive::Kernel(kernel) => kernel.name(),
        }
    }

    /// Whether each element of its result follows from the same place in its inputs, or from none.
    pub fn is_elementwise(&self) -> bool {
        matches!(
            self,
            Primitive::Scalar(_) | Primitive::Positions | Primitive::Uniform
        )
    }

    /// Roughly how many additions an element of its result takes as long as.
    pub fn cost(&self) -> usize {
        match self {
            Primitive::Scalar(scalar) => scalar.cost(),
            Primitive::Slice(_) => 0,
            Primitive::Uniform => 8,
            _ => 1,
        }
    }
}

impl From<Kernel> for Primitive {
    fn from(kernel: Kernel) -> Self {
        Primitive::Kernel(kernel)
    }
}
