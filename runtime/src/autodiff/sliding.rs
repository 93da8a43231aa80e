//! Laying out the windows that slide over a value, and adding them back.

use std::{ops::Range, sync::Arc};

use super::{
    pullback::Pullback,
    recorder::Expr,
    tape::{Detail, Rule},
};
use crate::{
    kernel::{Sweep, Window},
    shape::{Meta, Shape},
};

/// Some of a sweep's taps at some of its places.
type Piece = [Range<usize>; 2];

/// Few pieces, none of which reads an element twice.
fn disjoint_pieces(sweep: &Sweep) -> Vec<Piece> {
    let runs = |count: usize, run| {
        (0..count)
            .step_by(run)
            .map(move |first| first..count.min(first + run))
    };
    let [tap_period, place_period] = sweep.periods();
    let by_taps = runs(sweep.taps, tap_period).map(|taps| [taps, 0..sweep.places]);
    let by_places = runs(sweep.places, place_period).map(|places| [0..sweep.taps, places]);
    if by_taps.len() <= by_places.len() {
        by_taps.collect()
    } else {
        by_places.collect()
    }
}

/// `[planes, taps.., places..]`, from the stride of each tap and place.
fn window(of: Shape, pieces: &[Piece], stride: impl Fn(usize, usize) -> isize) -> Window {
    let (planes, _, _) = of.around(2);
    let mut dims = vec![(0..planes, of.strides()[1])];
    for side in 0..2 {
        let spatial = pieces.iter().enumerate();
        dims.extend(spatial.map(|(dim, piece)| (piece[side].clone(), stride(side, dim))));
    }
    let starts = dims
        .iter()
        .map(|(range, stride)| range.start * *stride as usize);
    let sizes = dims.iter().map(|(range, stride)| (range.len(), *stride));
    Window::new(starts.sum(), sizes)
}

fn in_image(image: Shape, sweeps: &[Sweep], pieces: &[Piece]) -> Window {
    // A step that is never taken may be too large to multiply.
    let step = |side: usize, dim: usize| {
        [sweeps[dim].dilation, sweeps[dim].stride][side].min(image[2 + dim])
    };
    window(image, pieces, |side, dim| {
        step(side, dim) as isize * image.strides()[2 + dim]
    })
}

fn sweeps<'a>(p: &Pullback<'_, 'a>) -> &'a Arc<[Sweep]> {
    let Detail::Sweeps(sweeps) = p.detail else {
        unreachable!()
    };
    sweeps
}

fn columns_of(image: Shape, sweeps: &[Sweep]) -> Shape {
    let fits = |(sweep, size): (&Sweep, &usize)| {
        sweep.padding == 0 && sweep.inputs == *size && sweep.places <= sweep.whole_places()
    };
    assert!(sweeps.iter().zip(&image[2..]).all(fits));
    let taps = sweeps.iter().map(|sweep| sweep.taps);
    let places = sweeps.iter().map(|sweep| sweep.places);
    (image[..2].iter().copied().chain(taps).chain(places)).collect()
}

impl Expr<'_> {
    /// From `[batch, channels, sizes..]` to `[batch, channels, taps.., places..]`, with no padding.
    pub fn unfold(self, along: &Arc<[Sweep]>) -> Self {
        let (image, shape) = (self.shape(), columns_of(self.shape(), along));
        let whole = Vec::from_iter(along.iter().map(|sweep| [0..sweep.taps, 0..sweep.places]));
        let columns = self.untracked().slice(in_image(image, along, &whole));
        let apply = |p: &mut Pullback| p.give(0, |p| p.gradient.fold(sweeps(p), p.meta(0).shape));
        self.recorder.derive(
            &[columns.reshape(shape)],
            &[self],
            Rule { needs: &[0], apply },
            Detail::Sweeps(along.clone()),
        )
    }

    /// The transpose of [`Expr::unfold`]: adds each element to where it would have been read.
    pub fn fold(self, along: &Arc<[Sweep]>, image: Shape) -> Self {
        let columns = columns_of(image, along);
        let mut parts = vec![Vec::new()];
        for pieces in along.iter().map(disjoint_pieces) {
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
            let stride = |side, dim| columns.strides()[2 + side * along.len() + dim];
            let part = self.untracked().slice(window(columns, pieces, stride));
            sum = sum.paste(Arc::new(in_image(image, along, pieces)), part, true);
        }
        let apply =
            |p: &mut Pullback| p.give(0, |p| p.gradient.unfold(sweeps(p)).reshape(p.meta(0).shape));
        self.recorder.derive(
            &[sum],
            &[self],
            Rule { needs: &[0], apply },
            Detail::Sweeps(along.clone()),
        )
    }
}
