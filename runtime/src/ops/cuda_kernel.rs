//! Kernels in the user's own CUDA source.

use std::{borrow::Borrow, sync::Arc};

use super::{Ops, apply::join};
use crate::{
    dtype::{DType, Literal, Number},
    error::mistake,
    kernel::{Foreign, Kernel},
    shape::Meta,
};

/// One launch of a kernel in CUDA C++, as part of a step's program. NVRTC compiles it on first use,
/// with no headers, and the result is cached on disk. It has no gradient, unless a
/// [`CustomOp`](crate::CustomOp) gives it one.
///
/// ```
/// use stepscope::{CudaKernel, prelude::*};
///
/// const SOURCE: &str = "
///     __global__ void cube(const float* x, float* y, long long count) {
///         long long i = (long long)blockIdx.x * blockDim.x + threadIdx.x;
///         if (i < count) y[i] = x[i] * x[i] * x[i];
///     }";
///
/// fn cube<'s>(x: &Var<'s>) -> Var<'s> {
///     if !x.step().device().is_cuda() || x.dtype() != DType::F32 {
///         return x.pow(3);
///     }
///     let kernel = CudaKernel::new(SOURCE, "cube").argument(x.numel());
///     // SAFETY: both hold `count` floats, and each thread touches one of them.
///     unsafe { kernel.launch(&[x], x.shape(), DType::F32) }
/// }
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct CudaKernel {
    source: &'static str,
    name: &'static str,
    grid: Option<([usize; 3], usize)>,
    arguments: Vec<u64>,
}

const THREADS: usize = 256;
const MAX_THREADS: usize = 1024;

impl CudaKernel {
    /// The `__global__` function `name` of `source`, which may be a template's instance such as
    /// `cube<float>`. Its parameters are a pointer to each input, a pointer to the output, and then
    /// the arguments. The source may use the type `bf16`, with `widen(x)` and `narrow<bf16>(x)`.
    pub fn new(source: &'static str, name: &'static str) -> Self {
        CudaKernel {
            source,
            name,
            grid: None,
            arguments: Vec::new(),
        }
    }

    /// Adds an argument: an integer as a `long long`, or a float as a `double`.
    pub fn argument(mut self, number: impl Number) -> Self {
        self.arguments.push(match number.literal() {
            Literal::Int(n) => n as u64,
            Literal::Float(x) => x.to_bits(),
        });
        self
    }

    /// Launches these blocks, of so many threads each. The default is enough blocks of 256 to give
    /// each element of the output a thread.
    pub fn grid(self, blocks: [usize; 3], threads: usize) -> Self {
        CudaKernel {
            grid: Some((blocks, threads)),
            ..self
        }
    }

    /// The kernel's output, of this shape and type. All values are dense and row-major. Source that
    /// does not compile is an error of the step, and so is a step that runs on the CPU.
    ///
    /// # Safety
    /// The kernel's parameters are as [`CudaKernel::new`] says. It reads only its inputs, writes
    /// all of its output and nothing else, and gives the same result if it is run again.
    #[must_use]
    #[track_caller]
    pub unsafe fn launch<T: Ops>(
        &self,
        inputs: &[impl Borrow<T>],
        shape: impl AsRef<[usize]>,
        dtype: DType,
    ) -> T {
        let shape = shape.as_ref();
        join(inputs, self.name, |x| {
            let result = Meta::new(shape, dtype);
            let (blocks, threads) = self
                .grid
                .unwrap_or(([result.shape.numel().div_ceil(THREADS), 1, 1], THREADS));
            // The driver would refuse these only when earlier kernels of the step had run.
            if !(1..=MAX_THREADS).contains(&threads)
                || blocks[0] >> 31 > 0
                || (blocks[1] | blocks[2]) >> 16 > 0
            {
                mistake!("CUDA cannot launch {blocks:?} blocks of {threads} threads");
            }
            if self.source.contains('\0') || self.name.contains('\0') {
                mistake!("the source holds a NUL");
            }
            let kernel = Foreign {
                source: self.source,
                name: self.name,
                blocks,
                threads,
                arguments: self.arguments.clone(),
            };
            x[0].recorder
                .launch(Kernel::Foreign(Arc::new(kernel)), x, &[result])[0]
                .opaque(x)
        })
    }
}
