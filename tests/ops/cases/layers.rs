use stepscope::prelude::*;

use crate::inputs::*;

cases! {
    [
        reals(&[&[3, 5], &[5, 7]]),
        reals(&[&[2, 3, 5], &[5, 1]]),
        reals(&[&[3, 5], &[2, 5, 2]]),
        reals(&[&[2, 1, 3, 4], &[3, 4, 2]]),
        reals(&[&[5], &[5]]),
        reals(&[&[5], &[2, 5, 3]]),
        reals(&[&[2, 3, 5], &[5]]),
        reals(&[&[1, 1], &[1, 1]]),
        reals(&[&[3, 0], &[0, 2]]),
        reals(&[&[0, 3, 2], &[2, 2]]),
        edge([given(&[INF, 1.0, 2.0, -1.0], &[2, 2]), given(&[1.0, -1.0, 0.0, 3.0], &[2, 2])]),
    ], |x, y| x.matmul(y) => "x @ y";
    [reals(&[&[2, 5, 3], &[2, 4, 5]])], |x, y| x.t().matmul(y.t()) => "x.mT @ y.mT";
    [reals(&[&[2, 3, 5], &[7, 5]]), reals(&[&[5], &[1, 5]])], |x, w| x.linear(w) => "F.linear(x, w)";
    [reals(&[&[2, 3, 5], &[7, 5], &[7]]), reals(&[&[5], &[2, 5], &[2]]), reals(&[&[0, 5], &[2, 5], &[2]])],
        |x, w, b| x.affine(w, b) => "F.linear(x, w, b)";
    [reals(&[&[3, 5], &[5, 5], &[5]])], |x, w, b| x + x.affine(w, b) => "x + F.linear(x, w, b)";
    [reals(&[&[2, 3, 7], &[7], &[7]]), reals(&[&[1], &[1], &[1]]), reals(&[&[0, 3], &[3], &[3]])],
        |x, w, b| x.layer_norm(w, b, 1e-3) => "F.layer_norm(x, w.shape, w, b, 1e-3)";
    [reals(&[&[2, 3, 7], &[7]]), reals(&[&[1], &[1]]), reals(&[&[0, 3], &[3]])],
        |x, w| x.rms_norm(w, 1e-3) + x => "F.rms_norm(x, w.shape, w, 1e-3) + x";
    [heads(2, 2, 3, 5), heads(4, 2, 5, 5), heads(1, 1, 1, 1), heads(2, 1, 0, 3)],
        |q, k, v| q.attention(k, v, Mask::none()) => "sdpa(q, k, v, enable_gqa=True)";
    [heads(3, 1, 5, 5), heads(2, 2, 2, 5)], |q, k, v| q.attention(k, v, Mask::causal().with_scale(0.3))
        => "sdpa(q, k, v, torch.ones(q.size(2), 5).tril(5 - q.size(2)) > 0, scale=0.3, enable_gqa=True)";
    [padded([false, true, false, false, false, true]), padded([false, false, true, true, true, true])],
        |q, k, v, hidden| q.attention(k, v, Mask::padding(hidden)) => "sdpa(q, k, v, ~hidden[:, None, None])";
    each(&[&[1, 2, 3, 4]]), |x| x.attention(x, x, Mask::causal()) => "sdpa(x, x, x, is_causal=True)";
}

fn heads(heads: usize, kv_heads: usize, queries: usize, keys: usize) -> Inputs {
    let memory = [2, kv_heads, keys, 3];
    reals(&[&[2, heads, queries, 3], &memory, &memory])
}

fn padded(hidden: [bool; 6]) -> Inputs {
    let mut inputs = heads(2, 2, 2, 3);
    inputs.tensors.push(given(&hidden, &[2, 3]));
    inputs
}
