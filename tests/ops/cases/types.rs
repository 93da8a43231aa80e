//! Type promotion, and ops on integers.

use stepscope::prelude::*;

use crate::inputs::*;

/// Sums of bf16 stay in f32 here, so those are left out where PyTorch rounds them.
const SUMMED: [DType; 6] = [
    DType::Bool,
    DType::U8,
    DType::I32,
    DType::I64,
    DType::F32,
    DType::F64,
];

cases! {
    typed_pairs(&DTYPES), |x, y| x + y => "x + y";
    typed_pairs(&DTYPES[1..]), |x, y| x - y => "x - y";
    typed_pairs(&DTYPES), |x, y| x * y => "x * y";
    typed_pairs(&DTYPES), |x, y| x / y => "x / y";
    typed_pairs(&DTYPES[1..]), |x, y| x.remainder(y) => "x.remainder(y)";
    typed_pairs(&DTYPES[1..]), |x, y| x.pow(y) => "x ** y";
    typed_pairs(&DTYPES), |x, y| x.maximum(y) => "x.maximum(y)";
    typed_pairs(&DTYPES), |x, y| x.le(y) => "x <= y";
    typed_pairs(&DTYPES), |x, y| x.where_(x.gt(1), y) => "x.where(x > 1, y)";
    typed_pairs(&DTYPES), |x, y| Var::cat(&[x.flatten(), y.flatten()], 0) => "joined([x, y])";
    typed(&DTYPES), |x| x + 2 => "x + 2";
    typed(&DTYPES), |x| x * 0.5 => "x * 0.5";
    typed(&DTYPES), |x| x / 2 => "x / 2";
    typed(&DTYPES[1..]), |x| x.pow(5) => "x ** 5";
    typed(&DTYPES[1..]), |x| x.pow(0.5) => "x ** 0.5";
    typed(&DTYPES[1..]), |x| x.clamp(1, 4) => "x.clamp(1, 4)";
    typed(&DTYPES[1..]), |x| x.clamp_min(1.5) => "x.clamp_min(1.5)";
    typed(&DTYPES[1..]), |x| (-x).abs().relu().sign().floor() => "(-x).abs().relu().sign().floor()";
    typed(&DTYPES), |x| x.exp() => "x.exp()";
    typed(&DTYPES), |x| x.masked_fill(x.eq(0), 1) => "x.masked_fill(x == 0, 1)";
    typed(&DTYPES), |x| x.t().flip(0).tril(0) => "x.t().flip(0).tril()";
    typed(&DTYPES), |x| x.amax(1, false) => "x.amax(1)";
    typed(&DTYPES[1..]), |x| x.argmin(1) => "x.argmin(1)";
    typed(&SUMMED), |x| x.sum_dim(0, false) => "x.sum(0)";
    typed(&DTYPES[1..]), |x| x.index_add(0, given(&[1_i64, 1], &[2]), x) => "x.index_add(0, torch.tensor([1, 1]), x)";
    typed(&DTYPES), |x| x.to_dtype(DType::Bool) => "x.bool()";
    typed(&DTYPES), |x| x.to_dtype(DType::U8) => "x.byte()";
    typed(&DTYPES), |x| x.to_dtype(DType::I32) => "x.int()";
    typed(&DTYPES[2..]), |x| (x * -1).to_dtype(DType::I32) => "(x * -1).int()";
    typed(&DTYPES), |x| x.to_dtype(DType::I64) => "x.long()";
    typed(&DTYPES), |x| x.to_dtype(DType::Bf16) => "x.bfloat16()";
    typed(&DTYPES), |x| x.to_dtype(DType::F32) => "x.float()";
    typed(&DTYPES), |x| x.to_dtype(DType::F64) => "x.double()";
    typed_pairs(&DTYPES[1..]), |x, y| x.floor_divide(y) => "x.div(y, rounding_mode='floor')";
    typed(&DTYPES[2..]), |x| (-x).floor_divide(2) => "(-x).div(2, rounding_mode='floor')";
    typed(&DTYPES[2..4]), |x| (x - 2).pow(x.flip(1) - 3) => "(x - 2) ** (x.flip(1) - 3)";
    typed(&DTYPES), |x| x.masked_fill(x.eq(0), 2.5) => "x.masked_fill(x == 0, 2.5)";
    typed(&SUMMED), |x| x.cumsum(1) => "x.cumsum(1)";
    typed(&SUMMED), |x| x.prod_dim(0, false) => "x.prod(0)";
    typed(&DTYPES[1..]), |x| x.topk(2, 1).0 => "x.topk(2, 1)[0]";
    typed(&DTYPES), |x| x.pad([1, 1], 1) => "F.pad(x, (1, 1), value=1)";
    typed(&DTYPES[1..]), |x| (-x).unsqueeze(0).max_pool2d(Pool::new(2).padding(1)) => "F.max_pool2d(-x[None], 2, 2, 1)";
    typed(&[DType::I64]), |x| Var::einsum("ij,kj", &[x, x]) => "torch.einsum('ij,kj', x, x)";
}
