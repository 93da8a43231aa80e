// A range from a positive position to a negative one is not empty here.
#![allow(clippy::reversed_empty_ranges)]

use stepscope::prelude::*;

use super::joined;
use crate::inputs::*;

cases! {
    each(&[&[3, 4, 5], &[2], &[0, 3]]), |x| x.reshape([2, -1]) => "x.reshape(2, -1)";
    unary(real), |x| x.flatten() => "x.flatten()";
    blocks_or_empty(), |x| x.flatten_from(1) => "x.flatten(1)";
    blocks_or_empty(), |x| x.squeeze(1) => "x.squeeze(1)";
    each(&[&[]]), |x| x.squeeze(-1) => "x.squeeze(-1)";
    unary(real), |x| x.unsqueeze(-1) => "x.unsqueeze(-1)";
    blocks_or_empty(), |x| x.transpose(0, -1) => "x.transpose(0, -1)";
    each(&[&[17, 33], &[3], &[]]), |x| x.t() => "x.t()";
    blocks_or_empty(), |x| x.permute([1, -1, 0]) => "x.permute(1, -1, 0)";
    each(&[&[2, 1, 3, 1, 2]]), |x| x.permute([3, 4, 1, 0, 2]) => "x.permute(3, 4, 1, 0, 2)";
    each(&[&[3, 1], &[1, 5], &[0, 1]]), |x| x.expand([2, -1, 5]) => "x.expand(2, -1, 5)";
    each(&[&[1, 3]]), |x| x.expand([0, 3]) => "x.expand(0, 3)";
    unary(real), |x| x.repeat([2, 1, 3]) => "x.repeat(2, 1, 3)";
    blocks_or_empty(), |x| x.flip([0, -1]) => "x.flip(0, -1)";
    each(&[&[1, 4], &[4, 1]]), |x| x.flip(0) => "x.flip(0)";
    each(&[&[3, 5, 2], &[0, 4]]), |x| x.narrow(1, 1, 3) => "x.narrow(1, 1, 3)";
    each(&[&[3, 5]]), |x| x.narrow(0, 3, 0) => "x.narrow(0, 3, 0)";
    blocks(), |x| x.select(1, -1) => "x.select(1, -1)";
    blocks_or_empty(), |x| joined(x.split(2, 1)) => "joined(x.split(2, 1))";
    blocks_or_empty(), |x| joined(x.chunk(3, -1)) => "joined(x.chunk(3, -1))";
    blocks(), |x| joined(x.unbind(1)) => "joined(x.unbind(1))";
    [reals(&[&[2, 3, 2], &[2, 1, 2]]), reals(&[&[2, 0], &[2, 3]])],
        |x, y| Var::cat(&[x, y, x], 1) => "torch.cat([x, y, x], 1)";
    [reals(&[&[2, 3], &[2, 3]]), reals(&[&[], &[]]), reals(&[&[0], &[0]])],
        |x, y| Var::stack(&[x, y], -1) => "torch.stack([x, y], -1)";
    blocks_or_empty(), |x| x.tril(0) => "x.tril()";
    blocks_or_empty(), |x| x.triu(-1) => "x.triu(-1)";
    each(&[&[4, 6]]), |x| x.narrow(1, 0, 4) * x.narrow(1, 2, 4).t() + x.select(0, 1).sum()
        => "x[:, :4] * x[:, 2:].t() + x[1].sum()";
    each(&[&[2, 5], &[0, 5]]), |x| joined(x.split_sizes([1, 0, 4], 1)) => "joined(x.split([1, 0, 4], 1))";
    blocks(), |x| x.i((.., 1..-1, -1)) => "x[:, 1:-1, -1]";
    blocks_or_empty(), |x| x.i((-2.., ..=1, 2..99)) => "x[-2:, :2, 2:99]";
    blocks(), |x| x.i(0) => "x[0]";
    blocks_or_empty(), |x| x.slice(-1, ..=-2) => "x[..., :-1]";
    blocks_or_empty(), |x| x.slice_by(1, (1.., ..), 2) => "x[:, 1::2, ::2]";
    [reals(&[&[3, 5], &[3, 2]]), reals(&[&[1, 1], &[1, 0]])],
        |x, y| x.slice_scatter(y, 1, 1) => "x.slice_scatter(y, 1, 1, 1 + y.size(1))";
    blocks_or_empty(), |x| x.pad([1, 2, 0, 3], 0.5) => "F.pad(x, (1, 2, 0, 3), value=0.5)";
    each(&[&[3, 5]]), |x| x.pad([-1, 2, 1, -2], 0) => "F.pad(x, (-1, 2, 1, -2))";
    each(&[&[2, 3, 5]]), |x| x.pad_with([4, 1, 0, 2], Padding::Reflect) => "F.pad(x, (4, 1, 0, 2), 'reflect')";
    blocks(), |x| x.pad_with([4, 0, 1, 2], Padding::Replicate) => "F.pad(x, (4, 0, 1, 2), 'replicate')";
    each(&[&[2, 3, 5]]), |x| x.pad_with([5, 1, 2, 0], Padding::Circular) => "F.pad(x, (5, 1, 2, 0), 'circular')";
    blocks_or_empty(), |x| x.roll(-8, 1) => "x.roll(-8, 1)";
    blocks_or_empty(), |x| x.repeat_interleave(3, 1) => "x.repeat_interleave(3, 1)";
    blocks_or_empty(), |x| x.diagonal() => "x.diagonal(0, -2, -1)";
    each(&[&[2, 3], &[1], &[0]]), |x| x.diag_embed() => "x.diag_embed()";
}
