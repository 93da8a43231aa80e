//! What one piece of work does for some of its rows.

use std::{ops::Range, sync::Arc};

use smallvec::{SmallVec, smallvec};

use crate::{
    compile::dims::merged,
    graph::{Primitive, ValueRef, Work},
    kernel::{Axis, Kernel, Lookup, Reduction, Window},
    shape::{Meta, Shape},
};

/// The rows `range` of `len`.
#[derive(Clone)]
pub(super) struct Tile {
    pub len: usize,
    pub range: Range<usize>,
}

/// An operand's cut, and the shape that it leaves.
type Portion = (Cut, Shape);

/// What a tile's work takes or gives of an operand.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Debug)]
pub(super) enum Cut {
    /// The operand is `[outer, len, inner]` for this `inner`, and the tile has its own rows of it.
    Rows(usize),
    Whole,
    /// Each tile gives a term of it.
    Summed,
    /// Each tile takes the last one's result, and gives it on.
    Carried,
}

pub(super) struct Piece {
    pub primitive: Primitive,
    /// The inputs, and then the outputs.
    pub operands: SmallVec<[(Cut, Shape); 4]>,
}

type Dims = SmallVec<[usize; 8]>;

/// The loops of some work, and those along which each operand lies, the outermost first.
struct Loops {
    sizes: Dims,
    operands: SmallVec<[Dims; 4]>,
}

/// The tile's rows of a value, as a window on it.
pub(super) fn rows_of(value: &ValueRef, inner: usize, tile: &Tile) -> Window {
    let slab = tile.len * inner;
    let dims = [
        (value.meta.shape.numel() / slab, slab as isize),
        (tile.range.len() * inner, 1),
    ];
    Window::new(tile.range.start * inner, dims)
}

pub(super) fn seen_as(value: ValueRef, shape: Shape) -> ValueRef {
    let meta = Meta {
        shape,
        ..value.meta
    };
    ValueRef { meta, ..value }
}

impl Tile {
    pub fn all(len: usize, each: usize) -> impl Iterator<Item = Tile> {
        (0..len).step_by(each).map(move |first| Tile {
            len,
            range: first..len.min(first + each),
        })
    }

    /// Of a size that the rows divide.
    pub fn share(&self, size: usize) -> usize {
        size / self.len * self.range.len()
    }

    /// If the rows, `inner` elements apart, lie within a dimension: its steps to each row.
    pub fn steps(&self, inner: usize, size: usize, stride: usize) -> Option<usize> {
        let steps = inner
            .checked_div(stride)
            .filter(|steps| steps * stride == inner)?;
        size.is_multiple_of(steps * self.len).then_some(steps)
    }
}

impl Loops {
    /// `has` says whether an operand lies along a dimension of `shape`.
    fn over(shape: &Shape, operands: usize, has: impl Fn(usize, usize) -> bool) -> Loops {
        let mut loops = Loops {
            sizes: Dims::new(),
            operands: smallvec![Dims::new(); operands],
        };
        let mut last = None;
        for dim in (0..shape.len()).filter(|dim| shape[*dim] != 1) {
            let owners = Dims::from_iter((0..operands).filter(|operand| has(*operand, dim)));
            match loops
                .sizes
                .last_mut()
                .filter(|_| last.as_ref() == Some(&owners))
            {
                Some(size) => *size *= shape[dim],
                None => {
                    (owners.iter())
                        .for_each(|owner| loops.operands[*owner].push(loops.sizes.len()));
                    loops.sizes.push(shape[dim]);
                }
            }
            last = Some(owners);
        }
        loops
    }

    fn stride(&self, operand: usize, dim: usize) -> Option<usize> {
        let own = &self.operands[operand];
        let inner = &own[own.iter().position(|other| *other == dim)? + 1..];
        Some(inner.iter().map(|dim| self.sizes[*dim]).product())
    }

    /// Shortens the loop that holds the rows of `operand`. Gives that loop, and each operand's part,
    /// whose shape has a dimension for every loop.
    fn cut(
        &mut self,
        operand: usize,
        inner: usize,
        tile: &Tile,
    ) -> Option<(usize, SmallVec<[Portion; 4]>)> {
        let locate = |dim: usize| {
            Some((
                dim,
                tile.steps(inner, self.sizes[dim], self.stride(operand, dim)?)?,
            ))
        };
        let (dim, steps) = (0..self.sizes.len()).find_map(locate)?;
        self.sizes[dim] = tile.share(self.sizes[dim]);
        let part = |operand: usize| {
            let cut =
                (self.stride(operand, dim)).map_or(Cut::Whole, |stride| Cut::Rows(stride * steps));
            let size = |dim| {
                if self.operands[operand].contains(&dim) {
                    self.sizes[dim]
                } else {
                    1
                }
            };
            (cut, (0..self.sizes.len()).map(size).collect())
        };
        Some((dim, (0..self.operands.len()).map(part).collect()))
    }
}

impl Piece {
    /// If `work` is independent across the rows of `operand`, which counts inputs and then outputs.
    pub fn of(work: &Work, operand: usize, inner: usize, tile: &Tile) -> Option<Piece> {
        let shapes = SmallVec::<[Shape; 4]>::from_iter(
            (work.inputs.iter().chain(&work.outputs)).map(|operand| operand.meta.shape),
        );
        if shapes.iter().any(|shape| shape.numel() == 0) {
            return None;
        }
        let (primitive, operands) = match &work.primitive {
            Primitive::Scalar(_) => {
                let whole = shapes.last()?;
                let has = |operand: usize, dim: usize| {
                    let own = &shapes[operand];
                    own.numel() == whole.numel() || own.size_from_end(whole.len() - 1 - dim) > 1
                };
                let (_, parts) = Loops::over(whole, shapes.len(), has).cut(operand, inner, tile)?;
                (work.primitive.clone(), parts)
            }
            &Primitive::Reduce(reduction, dims) => {
                let has = |operand: usize, dim: usize| operand == 0 || dims >> dim & 1 == 0;
                let mut loops = Loops::over(&shapes[0], 2, has);
                let (_, mut parts) = loops.cut(operand, inner, tile)?;
                if parts[1].0 == Cut::Whole {
                    parts[1].0 = (reduction == Reduction::Sum).then_some(Cut::Summed)?;
                }
                let reduced = (0..loops.sizes.len()).filter(|dim| !loops.operands[1].contains(dim));
                (
                    Primitive::Reduce(reduction, reduced.map(|dim| 1 << dim).sum()),
                    parts,
                )
            }
            Primitive::Gather(lookup) => {
                let (lookup, [source, indices, picked]) =
                    look_up(lookup, [0, 1, 2][operand], inner, tile)?;
                (
                    Primitive::Gather(lookup),
                    smallvec![source, indices, picked],
                )
            }
            Primitive::Kernel(Kernel::ScatterAdd(lookup)) => {
                let (lookup, [mut base, indices, part]) =
                    look_up(lookup, [0, 1, 2, 0][operand], inner, tile)?;
                if base.0 == Cut::Whole {
                    base.0 = Cut::Carried;
                }
                (
                    Kernel::ScatterAdd(lookup).into(),
                    smallvec![base, indices, part, base],
                )
            }
            Primitive::Slice(window) => {
                let (window, parts) = view(window, &shapes[0], operand == 0, inner, tile)?;
                (Primitive::Slice(window), parts.into_iter().collect())
            }
            &Primitive::Paste { ref window, add } => {
                let (window, [base, part]) = view(window, &shapes[0], operand != 1, inner, tile)?;
                (
                    Primitive::Paste { window, add },
                    smallvec![base, part, base],
                )
            }
            Primitive::Kernel(Kernel::AttentionBiasGrad(spec, rows))
                if (operand, inner, rows.len()) == (work.inputs.len(), spec.keys, tile.len) =>
            {
                let own = rows.start + tile.range.start..rows.start + tile.range.end;
                let result = (Cut::Rows(inner), spec.scores().with(2, own.len()));
                let inputs = shapes[..operand].iter().map(|shape| (Cut::Whole, *shape));
                (
                    Kernel::AttentionBiasGrad(spec.clone(), own).into(),
                    inputs.chain([result]).collect(),
                )
            }
            _ => return None,
        };
        Some(Piece {
            primitive,
            operands,
        })
    }
}

/// The operands are the source, the indices, and what they pick.
fn look_up(
    lookup: &Lookup,
    operand: usize,
    inner: usize,
    tile: &Tile,
) -> Option<(Lookup, [(Cut, Shape); 3])> {
    const SOURCES: usize = 2;
    let (axis, picked) = (lookup.axis, smallvec![0, 1, 3]);
    let indices = if lookup.per_element {
        Dims::clone(&picked)
    } else {
        smallvec![1]
    };
    let mut loops = Loops {
        sizes: smallvec![axis.outer, lookup.picks, axis.len, axis.inner],
        operands: smallvec![smallvec![0, SOURCES, 3], indices, picked],
    };
    let (_, parts) = loops
        .cut(operand, inner, tile)
        .filter(|(dim, _)| *dim != SOURCES)?;
    let [outer, picks, len, inner] = loops.sizes[..].try_into().ok()?;
    let axis = Axis { outer, len, inner };
    Some((
        Lookup {
            axis,
            picks,
            ..*lookup
        },
        parts[..].try_into().ok()?,
    ))
}

/// The tile's window, and its parts of the source and of the view. `inner` is of either.
fn view(
    window: &Window,
    source: &Shape,
    is_of_source: bool,
    inner: usize,
    tile: &Tile,
) -> Option<(Arc<Window>, [Portion; 2])> {
    let mut dims = merged(window.shape.iter().copied().zip(window.strides));
    let within = |dim: usize| dims[..dim].iter().map(|(size, _)| size).product::<usize>();
    let locate = |dim: usize| {
        let stride = usize::try_from(dims[dim].1).ok()?;
        let steps = tile.steps(
            inner,
            dims[dim].0,
            if is_of_source { stride } else { within(dim) },
        )?;
        Some((dim, steps, stride))
    };
    let (own, steps, stride) = (0..dims.len()).find_map(locate)?;
    let (seen, row, mut offset) = (
        Cut::Rows(steps * within(own)),
        steps * stride,
        window.offset,
    );
    dims[own].0 = tile.share(dims[own].0);
    let mut part = (Cut::Whole, *source);
    if row > 0 {
        // Every other dimension must stay within a row, or step over all the rows.
        let (slab, start) = (row * tile.len, (offset % (row * tile.len)) as isize);
        let mut reach = [start, start + (row - stride) as isize];
        for (_, (size, stride)) in dims.iter_mut().enumerate().filter(|(dim, _)| *dim != own) {
            match stride.unsigned_abs().is_multiple_of(slab) {
                true => *stride = stride.signum() * tile.share(stride.unsigned_abs()) as isize,
                false => reach[usize::from(*stride > 0)] += (*size as isize - 1) * *stride,
            }
        }
        if reach[0] < 0 || reach[1] >= row as isize || !source.numel().is_multiple_of(slab) {
            return None;
        }
        offset = tile.share(offset - start as usize) + start as usize;
        part = (Cut::Rows(row), Shape::new(&[tile.share(source.numel())]));
    }
    let window = Window::new(offset, dims.into_iter().rev());
    let seen = (seen, window.shape);
    Some((window.into(), [part, seen]))
}
