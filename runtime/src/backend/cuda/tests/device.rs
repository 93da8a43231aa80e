//! Opening and closing, memory, copies and faults.

use std::{process::Command, sync::Arc, thread};

use super::{
    Case, in_process_with,
    machine::{Machine, Mode},
    matmul,
    value::{Random, Value, arg},
};
use crate::{
    backend::cuda,
    dtype::DType::{Bf16, F32, I64},
    error::ErrorKind,
    kernel::{Attention, HeadLayout, Kernel, Real},
};

const MIB: usize = 1 << 20;

#[test]
fn a_gpu_that_is_not_there_is_unavailable() {
    let error = cuda::open(1000).err().expect("there are not so many");
    assert_eq!(error.kind(), ErrorKind::Unavailable);
    assert_eq!(cuda::card_memory(1000), None);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_hidden_by_the_environment_is_named() {
    if in_process_with("CUDA_VISIBLE_DEVICES", "-1") {
        let error = cuda::open(0).err().expect("it is hidden");
        assert_eq!(error.kind(), ErrorKind::Unavailable);
        assert!(
            error.to_string().contains("CUDA_VISIBLE_DEVICES"),
            "{error}"
        );
    }
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_memory_grows_in_place_and_survives_running_out() {
    let crate::backend::Gpu {
        memory: mut driver,
        mut backend,
        ..
    } = cuda::open(0).unwrap();
    let (page, all) = (
        driver.page(),
        driver.capacity().next_multiple_of(driver.page()),
    );
    let start = driver.reserve(2 * all).unwrap();
    let at = |pages: usize| start + (pages * page) as u64;
    let bytes = Random(1).value(I64, &[3 * page / 8]).bytes;
    let mut read = vec![0; bytes.len()];
    // SAFETY: each range is mapped before it is used, and only once.
    unsafe {
        driver.map(at(0), page).unwrap();
        backend.upload(at(0), &bytes[..page]).unwrap();
        assert_eq!(
            driver.map(at(1), all).unwrap_err().kind(),
            ErrorKind::OutOfMemory
        );
        assert!((5 * page..all).contains(&driver.available()));
        driver.map(at(1), 5 * page).unwrap();
        backend.upload(at(1), &bytes[page..]).unwrap();
        backend.copy(at(3), at(0), 3 * page).unwrap();
        driver.unmap(at(0), 3 * page);
        backend.download(at(3), &mut read).unwrap();
    }
    assert!(read == bytes);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_uploads_outrun_their_ring_from_any_thread() {
    let mut gpu = Machine::gpu();
    let (backend, arena) = (&mut gpu.backend, gpu.arena);
    let mut sent = Vec::new();
    let send = || {
        for (round, size) in [1, 0, 300_001, 9 * MIB + 5]
            .into_iter()
            .cycle()
            .take(80)
            .enumerate()
        {
            // SAFETY: it all fits in the arena.
            unsafe { backend.upload(arena + sent.len() as u64, &vec![round as u8; size]) }.unwrap();
            sent.resize(sent.len() + size, round as u8);
        }
        backend.end_step().unwrap();
    };
    thread::scope(|scope| scope.spawn(send).join()).unwrap();
    let mut read = vec![0; sent.len()];
    // SAFETY: as above.
    unsafe { backend.download(arena, &mut read) }.unwrap();
    assert!(read == sent);
}

fn run(gpu: &mut Machine, case: &Case, mode: Mode) -> Vec<Value> {
    gpu.run_in_place(&case.call, &case.inputs, &case.placements()[0], mode)
}

/// Attention that is long enough for cuDNN, if it is installed.
fn long_attention() -> Case {
    let view = |source| HeadLayout {
        source,
        offset: 0,
        batch_stride: 512 * 64,
        head_stride: 512 * 64,
        row_stride: 64,
    };
    let attention = Attention {
        batch: 1,
        heads: 1,
        kv_heads: 1,
        queries: 512,
        keys: 512,
        head_size: 64,
        scale: Real::new(0.125),
        causal: Some(0),
        sources: 3,
        q: view(0),
        k: view(1),
        v: view(2),
        out: view(0),
        ..Attention::default()
    };
    let x = Random(3).value(Bf16, &[512, 64]);
    let outputs = vec![x.arg(), arg(F32, &[512])];
    Case::exact(Kernel::Attention(Arc::new(attention)), vec![x; 3], outputs)
}

fn card_used_mib() -> usize {
    let query = [
        "--id=0",
        "--query-gpu=memory.used",
        "--format=csv,noheader,nounits",
    ];
    let output = Command::new("nvidia-smi").args(query).output().unwrap();
    String::from_utf8_lossy(&output.stdout)
        .trim()
        .parse()
        .unwrap()
}

#[test]
#[ignore = "needs a GPU that nothing else is using: pass --test-threads=1"]
fn gpu_is_given_back_whole_ten_times() {
    let large = |case: &Case| case.call.outputs[0].shape.numel() == 301 * 128;
    let products = matmul::products().into_iter().filter(large).step_by(16);
    let cases: Vec<_> = products.chain([long_attention()]).collect();
    let before = card_used_mib();
    for round in 0..10 {
        let mut gpu = Machine::gpu();
        for case in &cases {
            run(&mut gpu, case, Mode::Launch);
            run(&mut gpu, case, Mode::Replay);
        }
        let (free, total) = cuda::card_memory(0).unwrap();
        assert!(total - free > 256 * MIB);
        drop(gpu);
        let after = card_used_mib();
        assert!(
            after <= before + 8,
            "round {round}: from {before} to {after} MiB"
        );
        assert_eq!(cuda::card_memory(0), None);
    }
}
