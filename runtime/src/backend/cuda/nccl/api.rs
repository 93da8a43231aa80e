//! NCCL's functions, as `nccl.h` declares them.

use std::{
    ffi::{CStr, c_char, c_int, c_uint, c_void},
    ptr,
};

use cudarc::driver::sys::CUstream;

use crate::{
    backend::{
        collective::{Operation, Transfer},
        cuda::library::{self, Wanted, function_table},
    },
    dtype::DType,
    error::Result,
};

pub(super) type Status = c_int;
pub(super) const SUCCESS: Status = 0;
pub(super) const IN_PROGRESS: Status = 7;

const U8: c_int = 1;
pub(super) const U64: c_int = 5;
const F32: c_int = 7;
const F64: c_int = 8;
pub(super) const SUM: c_int = 0;
const AVERAGE: c_int = 4;

/// The first with communicators that do not block, which a safe abort needs.
const OLDEST: c_int = 21400;

/// `ncclComm_t`.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(super) struct Handle(pub *mut c_void);

// SAFETY: any thread may use a communicator, one at a time.
unsafe impl Send for Handle {}

/// `ncclUniqueId`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct UniqueId(pub [u8; 128]);

/// The start of `ncclConfig_t`. NCCL reads `size` bytes, and gives the later fields their defaults.
#[repr(C)]
pub(super) struct Config {
    size: usize,
    magic: c_uint,
    version: c_int,
    blocking: c_int,
    cluster_size: c_int,
}

impl Config {
    pub const NON_BLOCKING: Config = Config {
        size: size_of::<Config>(),
        magic: 0xcafe_beef,
        version: OLDEST,
        blocking: 0,
        cluster_size: c_int::MIN,
    };
}

function_table! {
    pub(super) struct Nccl {
        fn ncclGetVersion(*mut c_int) -> Status;
        fn ncclGetErrorString(Status) -> *const c_char;
        fn ncclGetLastError(Handle) -> *const c_char;
        fn ncclGetUniqueId(*mut UniqueId) -> Status;
        fn ncclCommInitRankConfig(*mut Handle, c_int, UniqueId, c_int, *mut Config) -> Status;
        fn ncclCommGetAsyncError(Handle, *mut Status) -> Status;
        fn ncclCommAbort(Handle) -> Status;
        fn ncclCommDestroy(Handle) -> Status;
        fn ncclGroupStart() -> Status;
        fn ncclGroupEnd() -> Status;
        fn ncclAllReduce(u64, u64, usize, c_int, c_int, Handle, CUstream) -> Status;
        fn ncclReduce(u64, u64, usize, c_int, c_int, c_int, Handle, CUstream) -> Status;
        fn ncclReduceScatter(u64, u64, usize, c_int, c_int, Handle, CUstream) -> Status;
        fn ncclBroadcast(u64, u64, usize, c_int, c_int, Handle, CUstream) -> Status;
        fn ncclAllGather(u64, u64, usize, c_int, Handle, CUstream) -> Status;
    }
}

impl Nccl {
    pub fn find() -> Result<Nccl> {
        let wanted = Wanted {
            title: "NCCL 2.14 or later, to train on several GPUs",
            files: &[library::file_name("nccl", 2)],
            wheel_folder: "nccl",
            package: "nvidia-nccl-cu12",
        };
        library::find(&wanted, |library, _| {
            let (nccl, mut version) = (Nccl::resolve(library)?, 0);
            // SAFETY: the pointer is to a local.
            unsafe { (nccl.ncclGetVersion)(&mut version) };
            match version {
                OLDEST.. => Ok(nccl),
                _ => Err(format!("its version is {version}")),
            }
        })
    }

    pub fn describe(&self, status: Status) -> String {
        // SAFETY: both give static C strings, and the second ignores its argument.
        let [summary, detail] = unsafe {
            let detail = (self.ncclGetLastError)(Handle(ptr::null_mut()));
            [(self.ncclGetErrorString)(status), detail]
                .map(|text| CStr::from_ptr(text).to_string_lossy())
        };
        format!("{summary}. {}", detail.trim())
    }

    /// # Safety
    /// The communicator and the stream are live, and the terms of `Peers::start` hold.
    pub unsafe fn enqueue(&self, transfer: &Transfer, on: Handle, stream: CUstream) -> Status {
        let (from, to, count) = (transfer.from, transfer.to, transfer.count);
        let op = if transfer.mean { AVERAGE } else { SUM };
        let dtype = match transfer.dtype {
            DType::U8 => U8,
            DType::F32 => F32,
            DType::F64 => F64,
            other => unreachable!("no transfer is of {other}"),
        };
        // SAFETY: by the caller's terms.
        unsafe {
            match transfer.operation {
                Operation::AllReduce => {
                    (self.ncclAllReduce)(from, to, count, dtype, op, on, stream)
                }
                Operation::Reduce { root } => {
                    (self.ncclReduce)(from, to, count, dtype, op, root as c_int, on, stream)
                }
                Operation::ReduceScatter => {
                    (self.ncclReduceScatter)(from, to, count, dtype, op, on, stream)
                }
                Operation::Broadcast { root } => {
                    (self.ncclBroadcast)(from, to, count, dtype, root as c_int, on, stream)
                }
                Operation::AllGather => (self.ncclAllGather)(from, to, count, dtype, on, stream),
            }
        }
    }
}
