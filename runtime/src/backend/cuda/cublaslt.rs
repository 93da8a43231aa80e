//! cuBLASLt's functions, and owners for its objects.

use std::{
    ffi::{c_int, c_void},
    ptr,
    sync::Arc,
};

use cudarc::cublaslt::sys::{
    cublasComputeType_t::{self as ComputeType, *},
    cublasLtEpilogue_t::CUBLASLT_EPILOGUE_BIAS,
    cublasLtMatmulAlgo_t,
    cublasLtMatmulDescAttributes_t::{self as DescAttribute, *},
    cublasLtMatmulHeuristicResult_t,
    cublasLtMatmulPreferenceAttributes_t::{self as PrefAttribute, *},
    cublasLtMatrixLayoutAttribute_t::{self as LayoutAttribute, *},
    cublasLtReductionScheme_t::CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE,
    cublasStatus_t,
    cudaDataType_t::{self as DataType, *},
};

use super::{
    context::Context,
    library::{self, Version, Wanted, function_table},
};
use crate::{
    dtype::DType,
    error::{Error, ErrorKind, Result},
    kernel::{Factor, Fp8, Matmul, Rounding},
};

type Object = *mut c_void;
/// Not an enum, because a newer library may give a value that it lacks.
type Status = c_int;
pub(super) type Algorithm = cublasLtMatmulAlgo_t;
type Destroy = unsafe extern "C" fn(Object) -> Status;
type Set<A> = unsafe extern "C" fn(Object, A, *const c_void, usize) -> Status;

function_table! {
    pub(super) struct Functions {
        fn cublasLtGetVersion() -> usize;
        fn cublasLtCreate(*mut Object) -> Status;
        fn cublasLtDestroy(Object) -> Status;
        fn cublasLtMatmulDescCreate(*mut Object, ComputeType, DataType) -> Status;
        fn cublasLtMatmulDescDestroy(Object) -> Status;
        fn cublasLtMatmulDescSetAttribute(Object, DescAttribute, *const c_void, usize) -> Status;
        fn cublasLtMatrixLayoutCreate(*mut Object, DataType, u64, u64, i64) -> Status;
        fn cublasLtMatrixLayoutDestroy(Object) -> Status;
        fn cublasLtMatrixLayoutSetAttribute(Object, LayoutAttribute, *const c_void, usize) -> Status;
        fn cublasLtMatmulPreferenceCreate(*mut Object) -> Status;
        fn cublasLtMatmulPreferenceDestroy(Object) -> Status;
        fn cublasLtMatmulPreferenceSetAttribute(Object, PrefAttribute, *const c_void, usize) -> Status;
        fn cublasLtMatmulAlgoGetHeuristic(
            Object, Object, Object, Object, Object, Object, Object, c_int, *mut Verdict, *mut c_int,
        ) -> Status;
        fn cublasLtMatmulAlgoCheck(
            Object, Object, Object, Object, Object, Object, *const Algorithm, *mut Verdict,
        ) -> Status;
        fn cublasLtMatmul(
            Object, Object, *const c_void, u64, Object, u64, Object, *const c_void, u64, Object,
            u64, Object, *const Algorithm, u64, usize, *mut c_void,
        ) -> Status;
    }
}

const ALLOC_FAILED: Status = cublasStatus_t::CUBLAS_STATUS_ALLOC_FAILED as Status;
const DESC_SCALE_POINTERS: [DescAttribute; 2] = [
    CUBLASLT_MATMUL_DESC_A_SCALE_POINTER,
    CUBLASLT_MATMUL_DESC_B_SCALE_POINTER,
];
const PREF_MIN_ALIGNMENTS: [PrefAttribute; 4] = [
    CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES,
    CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
    CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES,
    CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES,
];

/// What every operand's address is a multiple of. That is all that tensor cores need, and a promise
/// that followed the addresses would make the algorithm, and so the rounding, depend on them.
const ALIGNMENT: u32 = Factor::ALIGNMENT as u32;

/// `cublasLtMatmulHeuristicResult_t`, which in cudarc has an enum for `status`.
#[repr(C)]
pub(super) struct Verdict {
    algorithm: Algorithm,
    workspace: usize,
    status: Status,
    waves: f32,
    reserved: [c_int; 4],
}

const _: () = assert!(size_of::<Verdict>() == size_of::<cublasLtMatmulHeuristicResult_t>());

impl Verdict {
    const BLANK: Verdict = Verdict {
        algorithm: Algorithm { data: [0; 8] },
        workspace: 0,
        status: 0,
        waves: 0.0,
        reserved: [0; 4],
    };
}

impl Functions {
    /// `cuda` is the newest major version that the driver and the card take.
    pub fn find(cuda: u32, arch: u32) -> Result<Functions> {
        let (title, oldest) = match arch {
            100.. => ("cuBLASLt 12.8.4 or later", [12, 8, 4]),
            _ => ("cuBLASLt 12.0 or later", [12, 0, 0]),
        };
        let majors = (12..=cuda).rev();
        let files: Vec<_> = majors.map(|m| library::file_name("cublasLt", m)).collect();
        let wanted = Wanted {
            title,
            files: &files,
            wheel_folder: "cublas",
            package: library::REQUIRED_PACKAGES,
        };
        library::find(&wanted, |library, _| {
            let functions = Functions::resolve(library)?;
            match functions.version() {
                version if version < Version(oldest) => Err(format!("its version is {version}")),
                _ => Ok(functions),
            }
        })
    }

    pub fn version(&self) -> Version {
        // SAFETY: it only reports a number.
        Version::of(unsafe { (self.cublasLtGetVersion)() })
    }
}

fn check(action: &str, status: Status) -> Result<()> {
    let kind = match status {
        0 => return Ok(()),
        ALLOC_FAILED => ErrorKind::OutOfMemory,
        _ => ErrorKind::Device,
    };
    let message = format!("cuBLASLt failed to {action} (status {status})");
    Err(Error::new(kind, message))
}

/// One of the library's descriptors, which live on the host. `A` names its attributes.
struct Descriptor<A> {
    object: Object,
    set: Set<A>,
    destroy: Destroy,
}

// SAFETY: a descriptor is plain data, which the library lets any thread use.
unsafe impl<A> Send for Descriptor<A> {}
// SAFETY: it is changed after it is made only by `Handle::multiply`, whose callers take turns.
unsafe impl<A> Sync for Descriptor<A> {}

impl<A> Descriptor<A> {
    fn new(
        create: impl FnOnce(&mut Object) -> Status,
        set: Set<A>,
        destroy: Destroy,
    ) -> Result<Self> {
        let mut object = ptr::null_mut();
        check("make a descriptor", create(&mut object))?;
        Ok(Descriptor {
            object,
            set,
            destroy,
        })
    }

    fn set<T: Copy>(&self, attribute: A, value: T) -> Result<()> {
        let value = (&raw const value).cast();
        // SAFETY: the object is live, and the library copies the value after checking its size.
        let status = unsafe { (self.set)(self.object, attribute, value, size_of::<T>()) };
        check("set an attribute", status)
    }
}

impl<A> Drop for Descriptor<A> {
    fn drop(&mut self) {
        // SAFETY: nothing else holds the object.
        unsafe { (self.destroy)(self.object) };
    }
}

/// A product with its types. The factors' offsets are left to their addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Problem {
    pub product: Matmul,
    pub factors: DType,
    pub result: DType,
}

/// A problem in the library's terms. It is column-major, so it computes the transposed product:
/// its first factor is our `b`.
pub(super) struct Described {
    problem: Problem,
    operation: Descriptor<DescAttribute>,
    /// Of `b`, `a` and the result.
    layouts: [Descriptor<LayoutAttribute>; 3],
}

/// The addresses of one run. Those that the product does not use are ignored.
#[derive(Clone, Copy)]
pub(super) struct Operands {
    pub a: u64,
    pub b: u64,
    pub bias: u64,
    pub addend: u64,
    pub out: u64,
    pub workspace: u64,
    pub workspace_bytes: usize,
}

/// The library, started on one GPU. Its methods need the context to be current.
pub(super) struct Handle {
    api: Functions,
    object: Object,
    context: Arc<Context>,
}

// SAFETY: the library lets any thread use a handle.
unsafe impl Send for Handle {}
// SAFETY: as above, also at the same time.
unsafe impl Sync for Handle {}

fn data_type(dtype: DType) -> DataType {
    match dtype {
        DType::F64 => CUDA_R_64F,
        DType::Bf16 => CUDA_R_16BF,
        DType::F32 => CUDA_R_32F,
        _ => unreachable!("products take floats"),
    }
}

fn fp8_type(format: Fp8) -> DataType {
    match format {
        Fp8::E4m3 => CUDA_R_8F_E4M3,
        Fp8::E5m2 => CUDA_R_8F_E5M2,
    }
}

impl Handle {
    pub fn new(api: Functions, context: Arc<Context>) -> Result<Handle> {
        let _entered = context.enter()?;
        let mut object = ptr::null_mut();
        // SAFETY: the pointer is to a local.
        check("start", unsafe { (api.cublasLtCreate)(&mut object) }).map_err(|why| {
            library::unavailable(format!("{why}. It may be too old or too new for this GPU."))
        })?;
        Ok(Handle {
            api,
            object,
            context,
        })
    }

    /// By the release notes, a bias for one row or one column may come out wrong before 12.8.4.
    pub fn is_trusted_with(&self, product: &Matmul) -> bool {
        !product.bias || product.m.min(product.n) > 1 || self.api.version() >= Version([12, 8, 4])
    }

    pub fn describe(&self, problem: Problem) -> Result<Described> {
        let (api, product) = (&self.api, problem.product);
        let Matmul { batch, m, n, .. } = product;
        let scale = problem.result.accumulator();
        let compute = match scale {
            DType::F64 => CUBLAS_COMPUTE_64F,
            _ if product.rounding == Rounding::Tf32 && self.context.card.is_ampere_or_later() => {
                CUBLAS_COMPUTE_32F_FAST_TF32
            }
            _ => CUBLAS_COMPUTE_32F,
        };
        let operation = Descriptor::new(
            // SAFETY: the pointer is to a local.
            |object| unsafe { (api.cublasLtMatmulDescCreate)(object, compute, data_type(scale)) },
            api.cublasLtMatmulDescSetAttribute,
            api.cublasLtMatmulDescDestroy,
        )?;
        operation.set(CUBLASLT_MATMUL_DESC_TRANSA, i32::from(product.b.transposed))?;
        operation.set(CUBLASLT_MATMUL_DESC_TRANSB, i32::from(product.a.transposed))?;
        if product.bias {
            operation.set(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS)?;
            // The choice of algorithm looks only at this pointer's alignment.
            operation.set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, u64::from(ALIGNMENT))?;
        }
        let types = match product.rounding {
            Rounding::Fp8(formats) => {
                for attribute in DESC_SCALE_POINTERS {
                    operation.set(attribute, u64::from(ALIGNMENT))?;
                }
                // Gradients' long sums need the slower, exact accumulation.
                operation.set(
                    CUBLASLT_MATMUL_DESC_FAST_ACCUM,
                    i8::from(!formats.contains(&Fp8::E5m2)),
                )?;
                formats.map(fp8_type)
            }
            Rounding::None | Rounding::Tf32 => [data_type(problem.factors); 2],
        };
        let layout = |dtype, (factor, [_, rows, columns]): (Factor, [usize; 3])| {
            let (fast, slow) = match factor.transposed {
                true => (rows as u64, columns as u64),
                false => (columns as u64, rows as u64),
            };
            let leading = factor.leading as i64;
            let layout = Descriptor::new(
                // SAFETY: the pointer is to a local.
                |object| unsafe {
                    (api.cublasLtMatrixLayoutCreate)(object, dtype, fast, slow, leading)
                },
                api.cublasLtMatrixLayoutSetAttribute,
                api.cublasLtMatrixLayoutDestroy,
            )?;
            if batch > 1 {
                layout.set(CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, batch as i32)?;
                layout.set(
                    CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET,
                    factor.batch_stride as i64,
                )?;
            }
            Ok::<_, Error>(layout)
        };
        let ([a, b], out) = (product.factors(), [batch, m, n]);
        let layouts = [
            layout(types[1], b)?,
            layout(types[0], a)?,
            layout(data_type(problem.result), (Factor::dense(out, false), out))?,
        ];
        Ok(Described {
            problem,
            operation,
            layouts,
        })
    }

    /// The algorithm that the library expects to be quickest, if it has any.
    pub fn suggest(&self, described: &Described, workspace: usize) -> Result<Option<Algorithm>> {
        let api = &self.api;
        let preference = Descriptor::new(
            // SAFETY: the pointer is to a local.
            |object| unsafe { (api.cublasLtMatmulPreferenceCreate)(object) },
            api.cublasLtMatmulPreferenceSetAttribute,
            api.cublasLtMatmulPreferenceDestroy,
        )?;
        preference.set(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, workspace as u64)?;
        preference.set(
            CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
            CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE,
        )?;
        for attribute in PREF_MIN_ALIGNMENTS {
            preference.set(attribute, ALIGNMENT)?;
        }
        let [operation, b, a, out] = described.objects();
        let (mut best, mut found) = (Verdict::BLANK, 0);
        // SAFETY: the objects are live, and there is room for the one result asked for.
        let status = unsafe {
            let suggest = api.cublasLtMatmulAlgoGetHeuristic;
            suggest(
                self.object,
                operation,
                b,
                a,
                out,
                out,
                preference.object,
                1,
                &mut best,
                &mut found,
            )
        };
        Ok((status == 0 && found > 0 && best.status == 0).then_some(best.algorithm))
    }

    /// Whether the algorithm can run this problem in that much workspace.
    pub fn accepts(&self, described: &Described, algorithm: &Algorithm, workspace: usize) -> bool {
        let [operation, b, a, out] = described.objects();
        let mut verdict = Verdict::BLANK;
        // SAFETY: the objects are live, and the pointer is to a local.
        let status = unsafe {
            let check = self.api.cublasLtMatmulAlgoCheck;
            check(
                self.object,
                operation,
                b,
                a,
                out,
                out,
                algorithm,
                &mut verdict,
            )
        };
        status == 0 && verdict.status == 0 && verdict.workspace <= workspace
    }

    /// Queues the product.
    ///
    /// # Safety
    /// The operands are as large as the problem says, and no other thread is using `described`.
    pub unsafe fn multiply(
        &self,
        described: &Described,
        algorithm: &Algorithm,
        at: &Operands,
    ) -> Result<()> {
        let Problem {
            product, factors, ..
        } = described.problem;
        if product.bias {
            described
                .operation
                .set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, at.bias)?;
        }
        if product.takes_fp8() {
            let scales = [(at.b, product.n), (at.a, product.m)]
                .map(|(start, lines)| start + (lines * product.k) as u64);
            for (attribute, scale) in DESC_SCALE_POINTERS.into_iter().zip(scales) {
                described.operation.set(attribute, scale)?;
            }
        }
        static SINGLE: [f32; 2] = [0.0, 1.0];
        static DOUBLE: [f64; 2] = [0.0, 1.0];
        let scalar = |one: bool| -> *const c_void {
            match factors {
                DType::F64 => ptr::from_ref(&DOUBLE[usize::from(one)]).cast(),
                _ => ptr::from_ref(&SINGLE[usize::from(one)]).cast(),
            }
        };
        let (alpha, beta) = (scalar(true), scalar(product.addend));
        let addend = if product.addend { at.addend } else { at.out };
        let [operation, b, a, out] = described.objects();
        let stream = self.context.stream.cast();
        // SAFETY: by the caller's terms, and the objects are live.
        let status = unsafe {
            (self.api.cublasLtMatmul)(
                self.object,
                operation,
                alpha,
                at.b,
                b,
                at.a,
                a,
                beta,
                addend,
                out,
                at.out,
                out,
                algorithm,
                at.workspace,
                at.workspace_bytes,
                stream,
            )
        };
        check("multiply", status).map_err(|error| error.noting(format!("{:?}", described.problem)))
    }
}

impl Described {
    fn objects(&self) -> [Object; 4] {
        let [b, a, out] = &self.layouts;
        [self.operation.object, b.object, a.object, out.object]
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        // SAFETY: nothing else holds the handle, and none of its work is queued.
        let destroy = || _ = unsafe { (self.api.cublasLtDestroy)(self.object) };
        self.context.when_idle(destroy);
    }
}
