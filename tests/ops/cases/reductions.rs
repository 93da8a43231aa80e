use stepscope::prelude::*;

use super::joined;
use crate::inputs::*;

cases! {
    blocks_or_empty(), |x| x.sum() => "x.sum()";
    blocks_or_empty(), |x| x.sum_dim(1, true) => "x.sum(1, True)";
    blocks_or_empty(), |x| x.sum_dim([-1, 0], false) => "x.sum((-1, 0))";
    each(&[&[], &[1031]]), |x| x.sum_dim(0, false) => "x.sum(0)";
    blocks_or_empty(), |x| x.mean() => "x.mean()";
    blocks_or_empty(), |x| x.mean_dim([1, 2], true) => "x.mean((1, 2), True)";
    blocks(), |x| x.max() => "x.max()";
    blocks(), |x| x.min() => "x.min()";
    blocks(), |x| x.amax([0, 2], false) => "x.amax((0, 2))";
    blocks(), |x| x.amin(1, true) => "x.amin(1, True)";
    blocks(), |x| x.argmax(-1) => "x.argmax(-1)";
    blocks(), |x| x.argmin(0) => "x.argmin(0)";
    spread(), |x| x.var() => "x.var()";
    spread(), |x| x.var_dim([0, 2], true) => "x.var((0, 2), keepdim=True)";
    spread(), |x| x.std() => "x.std()";
    spread(), |x| x.std_dim(-1, false) => "x.std(-1)";
    blocks_or_empty(), |x| x.norm() => "x.norm()";
    blocks_or_empty(), |x| x.norm_dim(-1, false) => "x.norm(dim=-1)";
    blocks_or_empty(), |x| x.logsumexp(-1, false) => "x.logsumexp(-1)";
    blocks_or_empty(), |x| x.logsumexp([0, 1], true) => "x.logsumexp((0, 1), True)";
    blocks_or_empty(), |x| x.gt(1.5).any() => "(x > 1.5).any()";
    blocks_or_empty(), |x| x.gt(1.5).any_dim(1, false) => "(x > 1.5).any(1)";
    blocks_or_empty(), |x| x.all() => "x.all()";
    blocks_or_empty(), |x| x.gt(-1).all_dim(-1, true) => "(x > -1).all(-1, True)";
    blocks_or_empty(), |x| x.softmax(-1) => "x.softmax(-1)";
    blocks_or_empty(), |x| x.softmax(0) => "x.softmax(0)";
    blocks_or_empty(), |x| x.log_softmax(1) => "x.log_softmax(1)";
    each(&[&[], &[2, 131]]), |x| x.log_softmax(-1) => "x.log_softmax(-1)";
    blocks(), |x| both(x.max_dim(1)) => "joined(x.max(1))";
    blocks(), |x| both(x.min_dim(-1)) => "joined(x.min(-1))";
    each(&[&[2, 3], &[], &[0]]), |x| x.prod() => "x.prod()";
    blocks_or_empty(), |x| x.prod_dim(1, true) => "x.prod(1, True)";
    blocks_or_empty(), |x| x.cumsum(-1) => "x.cumsum(-1)";
    each(&[&[], &[131], &[8, 2], &[66, 2]]), |x| x.cumsum(0) => "x.cumsum(0)";
    blocks_or_empty(), |x| x.cumprod(1) => "x.cumprod(1)";
    blocks_or_empty(), |x| both(x.sort(1, false)) => "joined(x.sort(dim=1, stable=True))";
    unary(real), |x| both(x.sort(-1, true)) => "joined(x.sort(descending=True, stable=True))";
    blocks_or_empty(), |x| x.argsort(0, true) => "x.argsort(dim=0, descending=True, stable=True)";
    each(&[&[3, 131], &[3], &[0, 4]]), |x| both(x.topk(3, -1)) => "joined(x.topk(3))";
    each(&[&[5, 3]]), |x| both(x.topk(0, 0)) => "joined(x.topk(0, 0))";
    blocks_or_empty(), |x| x.normalize(-1) => "F.normalize(x, dim=-1)";
    [reals(&[&[3, 5], &[3, 5]]), reals(&[&[2, 1, 4], &[3, 4]]), reals(&[&[0, 2], &[2]])],
        |x, y| x.cosine_similarity(y, -1) => "F.cosine_similarity(x, y, -1)";
}

/// A single element has no variance to differentiate.
fn spread() -> [Inputs; 4] {
    let constant = Tensor::ones([2, 2, 3]).to_dtype(DType::F64);
    [
        reals(&[&[3, 5, 7]]),
        edge([real(&[1, 1, 1])]),
        edge([real(&[2, 0, 3])]),
        edge([constant]),
    ]
}

fn both<'s>((values, positions): (Var<'s>, Var<'s>)) -> Var<'s> {
    joined([values, positions])
}
