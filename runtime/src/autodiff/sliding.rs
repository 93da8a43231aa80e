//! Laying out the patches that a kernel slides over as columns, and adding them back.

use std::{ops::Range, sync::Arc};

use super::{
    pullback::Pullback,
    recorder::Expr,
    tape::{Detail, Rule},
};
use crate::{
    kernel::Window,
    shape::{MAX_RANK, Meta, Shape},
};

/// How a kernel moves along one dimension: tap `t` at place `p` reads `t * dilation + p * stride`.
#[derive(Clone, Copy)]
pub(crate) struct Sweep {
    pub taps: usize,
    pub dilation: usize,
    pub places: usize,
    pub stride: usize,
}

/// Some of a sweep's taps at some of its places.
type Piece = [Range<usize>; 2];

impl Sweep {
    /// How many elements it needs.
    pub fn extent(&self) -> usize {
        let last = |count: usize, step: usize| count.saturating_sub(1).saturating_mul(step);
        last(self.taps, self.dilation)
            .saturating_add(last(self.places, self.stride))
            .saturating_add(1)
    }

    fn whole(&self) -> Piece {
        [0..self.taps, 0..self.places]
    }

    /// Few pieces, none of which reads an element twice.
    fn disjoint_pieces(&self) -> Vec<Piece> {
        let (mut divisor, mut rest) = (self.stride, self.dilation);
        while rest > 0 {
            (divisor, rest) = (rest, divisor % rest);
        }
        let runs = |count: usize, run| {
            (0..count)
                .step_by(run)
                .map(move |first| first..count.min(first + run))
        };
        let by_taps = runs(self.taps, self.stride / divisor).map(|taps| [taps, 0..self.places]);
        let by_places =
            runs(self.places, self.dilation / divisor).map(|places| [0..self.taps, places]);
        if by_taps.len() <= by_places.len() {
            by_taps.collect()
        } else {
            by_places.collect()
        }
    }
}

/// `[channels, taps.., batch, places..]`, from each one's range and stride.
fn window(
    channels: (usize, isize),
    batch: (usize, isize),
    pieces: &[Piece],
    strides: impl Fn(usize, usize) -> isize,
) -> Window {
    let mut dims = Vec::new();
    for (side, (size, stride)) in [channels, batch].into_iter().enumerate() {
        dims.push((0..size, stride));
        let spatial = pieces.iter().enumerate();
        dims.extend(spatial.map(|(dim, piece)| (piece[side].clone(), strides(side, dim))));
    }
    Window {
        shape: dims.iter().map(|(range, _)| range.len()).collect(),
        offset: dims
            .iter()
            .map(|(range, stride)| range.start * *stride as usize)
            .sum(),
        strides: std::array::from_fn::<_, MAX_RANK, _>(|i| dims.get(i).map_or(0, |dim| dim.1)),
    }
}

fn in_image(image: Shape, sweeps: &[Sweep], pieces: &[Piece]) -> Window {
    let strides = image.strides();
    // A step that is never taken may be too large to multiply.
    let step = |side: usize, dim: usize| {
        [sweeps[dim].dilation, sweeps[dim].stride][side].min(image[2 + dim])
    };
    window(
        (image[1], strides[1]),
        (image[0], strides[0]),
        pieces,
        |side, dim| step(side, dim) as isize * strides[2 + dim],
    )
}

fn in_columns(columns: Shape, pieces: &[Piece]) -> Window {
    let (strides, half) = (columns.strides(), columns.len() / 2);
    window(
        (columns[0], strides[0]),
        (columns[half], strides[half]),
        pieces,
        |side, dim| strides[side * half + 1 + dim],
    )
}

fn sweeps<'a>(p: &Pullback<'_, 'a>) -> &'a Arc<[Sweep]> {
    let Detail::Sweeps(sweeps) = p.detail else {
        unreachable!()
    };
    sweeps
}

impl Expr<'_> {
    /// From `[batch, channels, sizes..]` to `[channels, taps.., batch, places..]`.
    pub fn unfold(self, along: &Arc<[Sweep]>) -> Self {
        let image = self.shape();
        assert!(
            along
                .iter()
                .zip(&image[2..])
                .all(|(sweep, size)| sweep.extent() <= *size)
        );
        let whole = Vec::from_iter(along.iter().map(Sweep::whole));
        let columns = self.untracked().slice(in_image(image, along, &whole));
        let apply = |p: &mut Pullback| p.give(0, |p| p.gradient.fold(sweeps(p), p.meta(0).shape));
        self.recorder.derive(
            &[columns],
            &[self],
            Rule { needs: &[0], apply },
            Detail::Sweeps(along.clone()),
        )
    }

    /// The transpose of [`Expr::unfold`]: adds each element to where it would have been read.
    pub fn fold(self, along: &Arc<[Sweep]>, image: Shape) -> Self {
        assert!(
            along
                .iter()
                .zip(&image[2..])
                .all(|(sweep, size)| sweep.extent() <= *size)
        );
        let mut parts = vec![Vec::new()];
        for pieces in along.iter().map(Sweep::disjoint_pieces) {
            let extended = |part: &Vec<Piece>| {
                Vec::from_iter(
                    pieces
                        .iter()
                        .map(|piece| [&part[..], std::slice::from_ref(piece)].concat()),
                )
            };
            parts = parts.iter().flat_map(extended).collect();
        }
        let mut sum = self.recorder.zeros(Meta {
            shape: image,
            dtype: self.dtype().accumulator(),
        });
        for pieces in &parts {
            let part = match parts.len() {
                1 => self.untracked(),
                _ => self.untracked().slice(in_columns(self.shape(), pieces)),
            };
            sum = sum.paste(Arc::new(in_image(image, along, pieces)), part, true);
        }
        let apply = |p: &mut Pullback| p.give(0, |p| p.gradient.unfold(sweeps(p)));
        self.recorder.derive(
            &[sum],
            &[self],
            Rule { needs: &[0], apply },
            Detail::Sweeps(along.clone()),
        )
    }
}
