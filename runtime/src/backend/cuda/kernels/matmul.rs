//! Launching the parts of a product that need no library.

use super::geometry::{THREADS, WARP, source};
use crate::{
    backend::{
        Call,
        cuda::{
            commands::{Commands, Grid, address},
            entry::{Entry, SourceFile, entry},
        },
    },
    dtype::DType,
    kernel::{Matmul, Role},
};

static SOURCE: SourceFile = source!("matmul.cu");

const TILE: usize = 64;

#[derive(Clone, Copy, bytemuck::NoUninit)]
#[repr(C)]
struct Product {
    sizes: [usize; 3],
    /// Each one's batch stride, leading dimension, and whether it is transposed.
    factors: [[usize; 3]; 2],
}

/// Where the views of the two factors start.
pub(in crate::backend::cuda) fn factor_addresses(product: &Matmul, call: &Call) -> [u64; 2] {
    [(Role::Left, product.a), (Role::Right, product.b)]
        .map(|(role, factor)| call[role].address + (factor.offset * call[role].dtype.size()) as u64)
}

pub(in crate::backend::cuda) fn plan(plan: &mut Commands, product: &Matmul, call: &Call) {
    let Matmul { batch, m, n, k, .. } = *product;
    let geometry = Product {
        sizes: [m, n, k],
        factors: [product.a, product.b].map(|factor| {
            [
                factor.batch_stride,
                factor.leading,
                factor.transposed.into(),
            ]
        }),
    };
    let [a, b] = factor_addresses(product, call);
    let [bias, addend] = [Role::Bias, Role::Addend].map(|role| address(call.input(role)));
    let (factors, result) = (call.inputs[0].dtype, call.outputs[0].dtype);
    let grid = Grid::new(batch * m.div_ceil(TILE) * n.div_ceil(TILE), THREADS);
    launch!(plan, entry!(SOURCE, matmul<factors, result>), grid;
        geometry, a, b, bias, addend, call.outputs[0].address);
}

pub(in crate::backend::cuda) fn sum_entry(result: DType) -> Entry {
    entry!(SOURCE, sum_pieces<result>)
}

/// Ends the call from `count` wide partial results at `pieces`, and one more at `rest` unless that is null.
/// A bias has `width` elements.
pub(in crate::backend::cuda) fn sum_pieces(
    plan: &mut Commands,
    call: &Call,
    [pieces, rest]: [u64; 2],
    count: usize,
    width: usize,
) {
    const PIECES_A_LANE: usize = 8;
    let (results, out) = (call.outputs[0].shape.numel(), call.outputs[0]);
    let lanes = (count / PIECES_A_LANE)
        .next_power_of_two()
        .min(THREADS / WARP);
    let [bias, addend] = [Role::Bias, Role::Addend].map(|role| address(call.input(role)));
    launch!(plan, sum_entry(out.dtype), Grid::new(results.div_ceil(THREADS / lanes), THREADS);
        pieces, rest, count as u32, lanes as u32, results, width, bias, addend, out.address);
}
