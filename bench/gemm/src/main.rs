//! Times the CPU back end's f32 matrix product beside those of `faer` and of `matrixmultiply`
//! (through `ndarray`), on all cores.

use std::time::Instant;

use stepscope::prelude::*;

/// `m`, `k`, `n`, and whether each factor is stored transposed: a layer of the `small` transformer
/// forward and backward, and a large square.
const PRODUCTS: [(usize, usize, usize, bool, bool); 5] = [
    (2048, 128, 512, false, true),
    (2048, 512, 128, false, true),
    (2048, 512, 128, false, false),
    (512, 2048, 128, true, false),
    (1024, 1024, 1024, false, false),
];

/// The best of many runs.
fn gflops(operations: usize, mut run: impl FnMut()) -> f64 {
    let seconds = (0..100).map(|_| {
        let start = Instant::now();
        run();
        start.elapsed().as_secs_f64()
    });
    operations as f64 / seconds.fold(f64::INFINITY, f64::min) / 1e9
}

/// Inside a step, a transpose is folded into the product that reads it.
#[eval_step]
fn multiply(factors: &[(Tensor, bool); 2]) -> Tensor {
    let [(a, a_transposed), (b, b_transposed)] = factors;
    let (a, b) = (step.input(a), step.input(b));
    let a = if *a_transposed { a.t() } else { a };
    a.matmul(if *b_transposed { b.t() } else { b }).detach()
}

fn main() -> Result<()> {
    println!("GFLOP/s                          stepscope    faer  matrixmultiply");
    for (m, k, n, a_transposed, b_transposed) in PRODUCTS {
        let factors =
            [(m, k, a_transposed), (k, n, b_transposed)].map(|(rows, columns, transposed)| {
                let shape = if transposed {
                    [columns, rows]
                } else {
                    [rows, columns]
                };
                (Tensor::randn(shape), transposed)
            });
        let data = [factors[0].0.to_vec::<f32>()?, factors[1].0.to_vec()?];
        let [(a, faer_a), (b, faer_b)] = [0, 1].map(|side| {
            let (tensor, transposed) = &factors[side];
            let (rows, columns) = (tensor.size(0), tensor.size(1));
            let array = ndarray::ArrayView2::from_shape((rows, columns), &data[side]).unwrap();
            let matrix = faer::MatRef::from_row_major_slice(&data[side], rows, columns);
            match transposed {
                true => (array.reversed_axes(), matrix.transpose()),
                false => (array, matrix),
            }
        });
        let (operations, mut out) = (2 * m * k * n, ndarray::Array2::zeros((m, n)));
        let ours = gflops(operations, || drop(multiply(&factors)));
        let faer = gflops(operations, || {
            let out = faer::MatMut::from_row_major_slice_mut(out.as_slice_mut().unwrap(), m, n);
            let (replace, threads) = (faer::Accum::Replace, faer::Par::rayon(0));
            faer::linalg::matmul::matmul(out, replace, faer_a, faer_b, 1.0, threads);
        });
        let third = gflops(operations, || {
            ndarray::linalg::general_mat_mul(1.0, &a, &b, 0.0, &mut out)
        });
        let mark = |transposed| if transposed { "T" } else { " " };
        let (a, b) = (mark(a_transposed), mark(b_transposed));
        println!("[{m:4}, {k:4}]{a} x [{k:4}, {n:4}]{b} {ours:12.0} {faer:7.0} {third:15.0}");
    }
    Ok(())
}
