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
        |q, k, v, hidden| q.attention(k, v, Mask::keeping(&hidden.eq(0))) => "sdpa(q, k, v, ~hidden[:, None, None])";
    [padded([false, true, false, false, false, true]), padded([false, false, true, true, true, true])],
        |q, k, v, hidden| q.attention(k, v, Mask::padding(hidden)) => "sdpa(q, k, v, ~hidden[:, None, None])";
    each(&[&[1, 2, 5, 3]]), |x| x.attention(x, x, Mask::none().with_window(2)) => "sdpa(x, x, x, torch.ones(5, 5).tril().triu(-1) > 0)";
    each(&[&[2, 1, 5, 3]]), |x| x.attention(x, x, Mask::none().with_documents(&x.step().arange(5).floor_divide(3)))
        => "sdpa(x, x, x, torch.block_diag(torch.ones(3, 3), torch.ones(2, 2)) > 0)";
    each(&[&[1, 2, 5, 4]]), |x| x.attention(x, x, Mask::none().with_soft_cap(0.7)) => "((x @ x.mT / 1.4).tanh() * 0.7).softmax(-1) @ x";
    [reals(&[&[5, 3], &[3, 4, 3]])], |x, w| x.grouped_linear(w, x.step().arange(3) * 2)
        => "torch.cat([x[:2] @ w[1].T, x[2:4] @ w[2].T, x.new_zeros(1, 4)])";
    each(&[&[1, 2, 3, 4]]), |x| x.attention(x, x, Mask::causal()) => "sdpa(x, x, x, is_causal=True)";
    each(&[&[2, 5, 24], &[1, 1, 24]]), |x| {
        let [q, k, v] = [(0, 16), (16, 4), (20, 4)].map(|(start, len)| by_head(&x.narrow(2, start, len), 4));
        q.attention(k, v, Mask::causal()).transpose(1, 2).flatten_from(2)
    } => "sdpa(*(p.unflatten(2, (-1, 4)).transpose(1, 2) for p in x.split([16, 4, 4], 2)), is_causal=True, enable_gqa=True).transpose(1, 2).flatten(2)";
    each(&[&[2, 3, 3, 2, 4]]), |x| {
        let parts = x.permute([2, 0, 3, 1, 4]);
        parts.select(0, 2).attention(parts.select(0, 0), parts.select(0, 1), Mask::none())
    } => "sdpa(*(x.permute(2, 0, 3, 1, 4)[i] for i in (2, 0, 1)))";
    each(&[&[2, 3, 8]]), |x| by_head(x, 4).attention(by_head(x, 4), by_head(x, 4).flip(2), Mask::none()).transpose(1, 2).flatten_from(2) + x
        => "sdpa(*[x.unflatten(2, (2, 4)).transpose(1, 2)] * 2, x.unflatten(2, (2, 4)).transpose(1, 2).flip(2)).transpose(1, 2).flatten(2) + x";
    each(&[&[2, 2, 6, 5]]), |x| x.narrow(2, 0, 3).narrow(3, 1, 3).attention(x.narrow(2, 2, 4).narrow(3, 0, 3), x.narrow(2, 1, 4).narrow(3, 2, 3), Mask::none())
        => "sdpa(x[:, :, :3, 1:4], x[:, :, 2:, :3], x[:, :, 1:5, 2:])";
    [reals(&[&[3, 6, 7], &[8, 5]])], |x, w| x.narrow(1, 2, 3).narrow(2, 2, 4).matmul(w.narrow(0, 2, 5).narrow(1, 0, 4).t())
        => "x[:, 2:5, 2:6] @ w[2:7, :4].T";
    [reals(&[&[4, 3, 5], &[2, 3, 5]]), reals(&[&[4, 3, 1], &[1, 3, 1]])], |x, y| x.transpose(0, 1).matmul(y.permute([1, 2, 0])).transpose(1, 2)
        => "(x.transpose(0, 1) @ y.permute(1, 2, 0)).mT";
    [reals(&[&[4, 3], &[5, 4, 2]])], |w, x| w.t().matmul(x) => "w.T @ x";
    [reals(&[&[4, 2, 3], &[3, 3], &[3, 3], &[3]])], |x, w, u, b| {
        (0..4).fold(x.select(0, 0), |h, t| (x.select(0, t).matmul(w.t()) + h.linear(u) + b).tanh())
    } => "[h := x[0], *(h := (t @ w.T + h @ u.T + b).tanh() for t in x)][-1]";
    each(&[&[3, 5]]), |x| x.layer_norm(1, 0, 1e-5) => "F.layer_norm(x, [5])";
    [reals(&[&[2, 6, 3, 2], &[6], &[6]]), reals(&[&[3, 3, 5], &[3], &[3]]), reals(&[&[0, 3, 2], &[3], &[3]])],
        |x, w, b| x.group_norm(3, w, b, 1e-3) => "F.group_norm(x, 3, w, b, 1e-3)";
    each(&[&[2, 4, 3]]), |x| x.group_norm(4, 1, 0, 1e-5) => "F.instance_norm(x)";
    each(&[&[2, 3, 5, 8], &[1, 8], &[0, 8]]), |x| nn::Rotary::new(8).forward(x) => "rotary(x, torch.arange(x.size(-2)))";
    each(&[&[2, 3, 7]]), |x| nn::Rotary::new(4).base(50).interleaved().forward_at(x, 100_000)
        => "rotary(x, torch.arange(3) + 100_000, 4, 50, interleaved=True)";
    [smooth([real(&[2, 2, 3, 4]), indices(99, &[2, 1, 3])])], |x, at| nn::Rotary::new(4).forward_at(x, at) => "rotary(x, at)";
    [reals(&[&[2, 3, 4], &[2, 4, 5]]), reals(&[&[1, 3, 1], &[2, 4, 2]]), reals(&[&[2, 3, 0], &[2, 0, 2]])],
        |x, y| Var::einsum("bij,bjk->bik", &[x, y]) => "torch.einsum('bij,bjk->bik', x, y)";
    [reals(&[&[2, 1, 3, 4], &[3, 2, 4]]), reals(&[&[1, 4], &[2, 4]])],
        |x, y| Var::einsum("...qd, ...kd -> ...kq", &[x, y]) => "torch.einsum('...qd, ...kd -> ...kq', x, y)";
    [reals(&[&[3], &[4]])],
        |x, y| Var::einsum("i,j", &[x, y]) => "torch.einsum('i,j', x, y)";
    [reals(&[&[3, 2], &[2, 4]])],
        |x, y| Var::einsum("ba,aC", &[x, y]) => "torch.einsum('ba,aC', x, y)";
    [reals(&[&[3, 3]]), reals(&[&[1, 1]])],
        |x| Var::einsum("ii", &[x]) => "torch.einsum('ii', x)";
    [reals(&[&[3, 2, 3]])],
        |x| Var::einsum("iji->ij", &[x]) => "torch.einsum('iji->ij', x)";
    [reals(&[&[3, 2, 2]])],
        |x| Var::einsum("i...->", &[x]) => "torch.einsum('i...->', x)";
    [reals(&[&[2, 3], &[4, 3, 5], &[2, 5]])],
        |x, y, z| Var::einsum("bn,anm,bm->ba", &[x, y, z]) => "torch.einsum('bn,anm,bm->ba', x, y, z)";
    [reals(&[&[2, 3, 2], &[], &[3, 4]])],
        |x, y, z| Var::einsum("ijk,,jl->j", &[x, y, z]) => "torch.einsum('ijk,,jl->j', x, y, z)";
    [reals(&[&[1, 2, 3, 4], &[1, 2, 5, 4], &[1, 2, 5, 7]]), reals(&[&[2, 2, 3, 4], &[2, 1, 5, 4], &[2, 1, 5, 1]])],
        |q, k, v| q.attention(k, v, Mask::none()) => "sdpa(q, k, v, enable_gqa=True)";
    [biased(real(&[4, 2, 3])), biased(real(&[2, 1, 1, 3])), Inputs { smooth: false, ..biased(given(&[0.5, -INF, 1.0, -INF, -INF, -INF], &[2, 3])) }],
        |q, k, v, bias| q.attention(k, v, Mask::none().with_bias(bias)) => "sdpa(q, k, v, bias, enable_gqa=True)";
    [biased(mask(&[2, 4, 2, 3]))], |q, k, v, hidden| q.attention(k, v, Mask::causal().hiding(hidden))
        => "sdpa(q, k, v, (~hidden).tril(1), enable_gqa=True)";
    [biased(mask(&[2, 3])), biased(mask(&[2, 1, 2, 3]))], |q, k, v, seen| q.attention(k, v, Mask::none().allowing(seen))
        => "sdpa(q, k, v, seen, enable_gqa=True)";
    [biased(real(&[4, 2, 3]))], |q, k, v, bias| q.attention(k, v, Mask::none().with_bias(bias).hiding(&bias.gt(1.25)).allowing(&bias.gt(-1.25)))
        => "sdpa(q, k, v, bias.masked_fill(bias.abs() > 1.25, -inf), enable_gqa=True)";
    [smooth([real(&[2, 2, 3, 4]), indices(99, &[2, 3])]), smooth([real(&[3, 2, 1, 4]), indices(99, &[3, 1])])],
        |x, at| nn::Rotary::new(4).forward_at(x, at) => "rotary(x, at[:, None])";
    [smooth([real(&[2, 2, 3, 4]), indices(99, &[])])], |x, first| nn::Rotary::new(4).forward_at(x, first)
        => "rotary(x, torch.arange(3) + first)";
}

fn by_head<'s>(x: &Var<'s>, size: usize) -> Var<'s> {
    x.reshape([x.size(0), x.size(1), x.size(2) / size, size])
        .transpose(1, 2)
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

fn biased(bias: Tensor) -> Inputs {
    let mut inputs = heads(4, 2, 2, 3);
    inputs.tensors.push(bias);
    inputs
}
