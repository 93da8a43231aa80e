//! Launching the product that needs no library.

use super::geometry::{THREADS, source};
use crate::{
    backend::{
        Call,
        cuda::{
            commands::{Commands, Grid, address},
            entry::{SourceFile, entry},
        },
    },
    kernel::{Matmul, Role},
};

static SOURCE: SourceFile = source!("matmul.cu");

const TILE: usize = 64;

#[derive(Clone, Copy, bytemuck::NoUninit)]
#[repr(C)]
struct Product {
    sizes: [usize; 3],
    transposed: [u32; 2],
}

pub(in crate::backend::cuda) fn plan(plan: &mut Commands, product: &Matmul, call: &Call) {
    let Matmul { batch, m, n, k, .. } = *product;
    let geometry = Product {
        sizes: [m, n, k],
        transposed: [product.a_transposed, product.b_transposed].map(u32::from),
    };
    let [a, b, bias, addend] =
        [Role::Left, Role::Right, Role::Bias, Role::Addend].map(|role| address(call.input(role)));
    let (factors, result) = (call.inputs[0].dtype, call.outputs[0].dtype);
    let grid = Grid::new(batch * m.div_ceil(TILE) * n.div_ceil(TILE), THREADS);
    launch!(plan, entry!(SOURCE, matmul<factors, result>), grid;
        geometry, a, b, bias, addend, call.outputs[0].address);
}
