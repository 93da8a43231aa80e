use stepscope::prelude::*;

use crate::inputs::*;

cases! {
    [reals(&[&[2, 3, 7], &[4, 3, 3]]), reals(&[&[1, 1], &[1, 1, 1]]), reals(&[&[0, 2, 5], &[3, 2, 2]]), reals(&[&[1, 2, 9], &[2, 2, 8]])],
        |x, w| x.conv1d(w, Conv::new()) => "F.conv1d(x, w)";
    [reals(&[&[2, 4, 17], &[6, 2, 4]])], |x, w| x.conv1d(w, Conv::new().stride(4).dilation(2).padding(3).groups(2))
        => "F.conv1d(x, w, None, 4, 3, 2, 2)";
    [
        reals(&[&[2, 3, 5, 7], &[4, 3, 3, 3]]),
        reals(&[&[2, 1, 1], &[1, 2, 3, 2]]),
        edge([given(&[1.0, INF, -2.0, 0.5], &[1, 1, 2, 2]), real(&[1, 1, 2, 2])]),
    ], |x, w| x.conv2d(w, Conv::new().padding(1)) => "F.conv2d(x, w, padding=1)";
    [reals(&[&[2, 3, 7, 8], &[6, 1, 3, 2]])],
        |x, w| x.conv2d(w, Conv::new().stride([2, 3]).dilation([1, 2]).padding([0, 2]).groups(3))
        => "F.conv2d(x, w, None, (2, 3), (0, 2), (1, 2), 3)";
    [reals(&[&[2, 2, 4, 6], &[3, 2, 2, 2]]), reals(&[&[2, 2, 5, 5], &[3, 2, 1, 1]])],
        |x, w| x.conv2d(w, Conv::new().stride(2)) => "F.conv2d(x, w, stride=2)";
    [reals(&[&[2, 2, 5, 4], &[3, 2, 2, 2]])], |x, w| x.conv2d(w, Conv::new().stride([3, 2])) => "F.conv2d(x, w, stride=(3, 2))";
    [reals(&[&[1, 2, 5, 4], &[3, 2, 4, 3]])], |x, w| x.conv2d(w, Conv::new().same_padding()) => "F.conv2d(x, w, padding='same')";
    [reals(&[&[2, 2, 3, 4, 3], &[2, 2, 2, 3, 2]])], |x, w| x.conv3d(w, Conv::new().stride([1, 2, 1]).padding(1))
        => "F.conv3d(x, w, None, (1, 2, 1), 1)";
    [reals(&[&[2, 3, 5], &[3, 2, 3]]), reals(&[&[1, 1], &[1, 1, 1]]), reals(&[&[0, 2, 3], &[2, 2, 2]])],
        |x, w| x.conv_transpose1d(w, Conv::new().stride(2)) => "F.conv_transpose1d(x, w, stride=2)";
    [reals(&[&[2, 4, 3, 5], &[4, 3, 3, 2]])], |x, w| {
        let options = Conv::new().stride([2, 3]).padding([1, 0]).output_padding([1, 2]);
        x.conv_transpose2d(w, options.groups(2).dilation([1, 2]))
    } => "F.conv_transpose2d(x, w, None, (2, 3), (1, 0), (1, 2), 2, (1, 2))";
    [reals(&[&[1, 2, 2, 3, 2], &[2, 2, 2, 2, 2]])], |x, w| x.conv_transpose3d(w, Conv::new()) => "F.conv_transpose3d(x, w)";
    &blocks()[..3], |x| x.max_pool1d(Pool::new(2).stride(1).padding(1)) => "F.max_pool1d(x, 2, 1, 1)";
    images(), |x| x.max_pool2d(2) => "F.max_pool2d(x, 2)";
    images(), |x| x.max_pool2d(Pool::new(3).stride(2).padding(1).ceil_mode()) => "F.max_pool2d(x, 3, 2, 1, ceil_mode=True)";
    each(&[&[2, 2, 5, 7]]), |x| x.max_pool2d(Pool::new([2, 3]).stride(1).dilation(2))
        => "F.max_pool2d(x, (2, 3), 1, 0, 2)";
    each(&[&[1, 2, 3, 4, 5]]), |x| x.max_pool3d(2) => "F.max_pool3d(x, 2)";
    each(&[&[2, 3, 7], &[1, 3]]), |x| x.avg_pool1d(Pool::new(3).stride(2)) => "F.avg_pool1d(x, 3, 2)";
    images(), |x| x.avg_pool2d(Pool::new(3).stride(2).padding(1).ceil_mode()) => "F.avg_pool2d(x, 3, 2, 1, True)";
    images(), |x| x.avg_pool2d(Pool::new([2, 3]).padding(1).exclude_padding()) => "F.avg_pool2d(x, (2, 3), None, 1, False, False)";
    each(&[&[1, 2, 3, 4, 5]]), |x| x.avg_pool3d(2) => "F.avg_pool3d(x, 2)";
    blocks(), |x| x.adaptive_avg_pool1d(4) => "F.adaptive_avg_pool1d(x, 4)";
    images(), |x| x.adaptive_avg_pool2d(1) => "F.adaptive_avg_pool2d(x, 1)";
    images(), |x| x.adaptive_avg_pool2d([3, 2]) => "F.adaptive_avg_pool2d(x, (3, 2))";
    images(), |x| x.interpolate([10, 3], Interpolation::Nearest) => "F.interpolate(x, (10, 3))";
    each(&[&[2, 2, 7], &[1, 1, 1]]), |x| x.interpolate([11], Interpolation::Linear) => "F.interpolate(x, 11, mode='linear')";
    &images()[..3], |x| x.interpolate([3, 9], Interpolation::Linear) => "F.interpolate(x, (3, 9), mode='bilinear')";
    &images()[..3], |x| x.interpolate([1, 9], Interpolation::LinearAligned) => "F.interpolate(x, (1, 9), mode='bilinear', align_corners=True)";
    each(&[&[1, 2, 2, 3, 4]]), |x| x.interpolate([3, 3, 2], Interpolation::Linear) => "F.interpolate(x, (3, 3, 2), mode='trilinear')";
    &images()[..3], |x| x.interpolate([8, 4], Interpolation::Cubic) => "F.interpolate(x, (8, 4), mode='bicubic')";
    &images()[..3], |x| x.interpolate([8, 4], Interpolation::CubicAligned) => "F.interpolate(x, (8, 4), mode='bicubic', align_corners=True)";
    &images()[..3], |x| x.interpolate([2, 9], Interpolation::LinearAntialiased) => "F.interpolate(x, (2, 9), mode='bilinear', antialias=True)";
    &images()[..3], |x| x.interpolate([3, 2], Interpolation::CubicAntialiased) => "F.interpolate(x, (3, 2), mode='bicubic', antialias=True)";
    each(&[&[1, 2, 2, 3, 2, 2]]), |x| x.interpolate([3, 3, 1, 4], Interpolation::Nearest)
        => "x[:, :, [0, 0, 1]][:, :, :, :, :1][..., [0, 0, 1, 1]]";
    grids(), |x, at| x.grid_sample(at, GridSample::new()) => "F.grid_sample(x, at)";
    grids(), |x, at| x.grid_sample(at, GridSample::new().padding_mode(Padding::Replicate).align_corners())
        => "F.grid_sample(x, at, 'bilinear', 'border', True)";
    grids(), |x, at| x.grid_sample(at, GridSample::new().mode(Interpolation::Nearest).padding_mode(Padding::Reflect))
        => "F.grid_sample(x, at, 'nearest', 'reflection')";
    &grids()[..2], |x, at| x.grid_sample(at, GridSample::new().mode(Interpolation::CubicAligned).padding_mode(Padding::Reflect))
        => "F.grid_sample(x, at, 'bicubic', 'reflection', True)";
    each(&[&[2, 8, 3, 2], &[4, 1, 1]]), |x| x.pixel_shuffle(2) => "F.pixel_shuffle(x, 2)";
    each(&[&[2, 2, 3, 6]]), |x| x.pixel_unshuffle(3) => "F.pixel_unshuffle(x, 3)";
    each(&[&[2, 3, 5, 6], &[2, 4, 4]]), |x| x.unfold([3, 2], Conv::new().stride([1, 2]).padding(1).dilation([1, 2]))
        => "F.unfold(x, (3, 2), (1, 2), 1, (1, 2))";
    each(&[&[2, 12, 15]]), |x| x.fold([5, 6], [3, 2], Conv::new().stride([1, 2]).padding(1).dilation([1, 2]))
        => "F.fold(x, (5, 6), (3, 2), (1, 2), 1, (1, 2))";
    [reals(&[&[2, 3, 4], &[3]]), reals(&[&[5], &[1]])], |x, w| x.prelu(w) => "F.prelu(x, w)";
}

/// Odd, tiny and empty batches of images, then one with ties and infinities.
fn images() -> Vec<Inputs> {
    let special = [1.0, 1.0, -INF, 0.0, 1.0, 0.5, 2.0, 2.0, INF, 0.0, -1.0, 2.0];
    let mut sets = each(&[&[2, 3, 5, 6], &[1, 1, 2, 2], &[0, 2, 4, 4]]);
    sets.push(edge([given(&special, &[1, 1, 3, 4])]));
    sets
}

/// Images, and then a volume, each with points inside it and beyond.
fn grids() -> Vec<Inputs> {
    vec![
        reals(&[&[2, 3, 4, 5], &[2, 3, 2, 2]]),
        reals(&[&[1, 1, 1, 2], &[1, 1, 5, 2]]),
        reals(&[&[1, 2, 3, 2, 3], &[1, 2, 3, 2, 3]]),
    ]
}
