//! Moving blocks of pixels into the channels, and back.

use super::{
    Conv, Padding, pad,
    spatial::{Sizes, batched},
};
use crate::{autodiff::Expr, error::mistake, kernel::Sweep, shape::Shape};

/// The number of images, then their channels, height and width.
fn images(x: Expr, factor: usize) -> [usize; 4] {
    let shape = x.shape();
    let Some((outer, [channels, height, width])) = shape.split_last_chunk() else {
        mistake!("shape {shape:?} is not [.., channels, height, width]");
    };
    if factor == 0 {
        mistake!("the factor must be at least 1");
    }
    [outer.iter().product(), *channels, *height, *width]
}

pub(super) fn shuffle(x: Expr, factor: usize) -> Expr {
    let (shape, [count, channels, height, width]) = (x.shape(), images(x, factor));
    let block = factor.saturating_mul(factor);
    if !channels.is_multiple_of(block) {
        mistake!("the {channels} channels of shape {shape:?} are no multiple of {factor} squared");
    }
    let split = Shape::new(&[count, channels / block, factor, factor, height, width]);
    let sizes = [split[1], height * factor, width * factor];
    let moved = x.reshape(split).permute(&[0, 1, 4, 2, 5, 3]);
    moved.reshape(shape.splice(shape.len() - 3, 3, &sizes))
}

pub(super) fn unshuffle(x: Expr, factor: usize) -> Expr {
    let (shape, [count, channels, height, width]) = (x.shape(), images(x, factor));
    if !height.is_multiple_of(factor) || !width.is_multiple_of(factor) {
        mistake!("the height and width of shape {shape:?} are not both multiples of {factor}");
    }
    let split = Shape::new(&[
        count,
        channels,
        height / factor,
        factor,
        width / factor,
        factor,
    ]);
    let sizes = [channels * factor * factor, split[2], split[4]];
    let moved = x.reshape(split).permute(&[0, 1, 3, 5, 2, 4]);
    moved.reshape(shape.splice(shape.len() - 3, 3, &sizes))
}

/// The taps of a window, and its places.
fn counts(sweeps: &[Sweep]) -> [usize; 2] {
    let all = |size: fn(&Sweep) -> usize| sweeps.iter().map(size).fold(1, usize::saturating_mul);
    [all(|sweep| sweep.taps), all(|sweep| sweep.places)]
}

pub(super) fn unfold(x: Expr, kernel: Sizes, options: Conv) -> Expr {
    batched(x, 2, |x| {
        let shape = x.shape();
        let (margins, padding, sweeps) = options.windows(&shape[2..], kernel);
        let [taps, places] = counts(&sweeps);
        let columns = pad::extend(x, &margins, padding).unfold(&sweeps.into());
        columns.reshape(Shape::new(&[shape[0], shape[1] * taps, places]))
    })
}

pub(super) fn fold(x: Expr, size: Sizes, kernel: Sizes, options: Conv) -> Expr {
    batched(x.to_float(), 1, |x| {
        let (shape, sizes) = (x.shape(), size.each("size", 2, 1));
        let (margins, padding, sweeps) = options.windows(&sizes, kernel);
        let [taps, places] = counts(&sweeps);
        if padding != Padding::Zeros {
            mistake!("folding drops its padding, which can only be zeros");
        }
        if !shape[1].is_multiple_of(taps) || shape[2] != places {
            mistake!(
                "shape {shape:?} is not [batch, channels * {taps}, {places}], the windows of {kernel:?} over {size:?}"
            );
        }
        let padded = [
            shape[0],
            shape[1] / taps,
            sweeps[0].inputs,
            sweeps[1].inputs,
        ];
        let whole = x.fold(&sweeps.into(), Shape::new(&padded));
        let cropped = (0..2).fold(whole, |y, dim| {
            y.narrow(2 + dim, margins[dim][0], sizes[dim])
        });
        cropped.cast(x.dtype())
    })
}
