//! Machines that we do not have, played by the driver of `.ci/idle_driver.c`. Each test runs again as
//! a child that has the made-up machine around it.

#![cfg(target_os = "linux")]

mod common;

use std::{
    env, fs,
    process::Command,
    sync::atomic::{AtomicBool, Ordering},
    thread,
};

use common::example::example;
use stepscope::{Cause, Check, prelude::*};

const DRIVER: &str = "libcuda.so.1";
const BLAS: &str = "libcublasLt.so.12";

/// Runs `body` where the loader finds the stand-in under these names, and gives what it wrote to
/// stderr. In the child, it ends the process.
fn on_machine(files: &[&str], variables: &str, body: impl FnOnce() -> Result<()>) -> String {
    let machine = format!("{files:?} {variables}");
    match env::var("TEST_MACHINE") {
        Ok(own) if own == machine => {
            body().unwrap();
            std::process::exit(0)
        }
        Ok(_) => return String::new(),
        Err(_) => {}
    }
    let folder = tempfile::tempdir().unwrap();
    let built = folder.path().join("built");
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/.ci/idle_driver.c");
    let mut cc = Command::new("cc");
    cc.args(["-shared", "-fPIC", source, "-o"]).arg(&built);
    assert!(cc.status().unwrap().success());
    for file in files {
        fs::copy(&built, folder.path().join(file)).unwrap();
    }
    let test = thread::current().name().unwrap().to_owned();
    let output = Command::new(env::current_exe().unwrap())
        .args([&test, "--exact", "--ignored", "--nocapture"])
        .envs(variables.split(' ').filter_map(|pair| pair.split_once('=')))
        .env("TEST_MACHINE", &machine)
        .env("LD_LIBRARY_PATH", folder.path())
        .output()
        .unwrap();
    let said = String::from_utf8_lossy(&output.stderr).into_owned();
    assert!(output.status.success(), "{machine}: {said}");
    said
}

fn is_child() -> bool {
    env::var_os("TEST_MACHINE").is_some()
}

fn check(subject: &str) -> Check {
    let mut checks = stepscope::doctor().checks.into_iter();
    checks.find(|check| check.subject == subject).unwrap()
}

#[train_step]
fn train(layer: &nn::Linear, opt: &mut Sgd) -> Result<()> {
    opt.step(layer.forward(&step.randn([48, 64])).sqr().mean().backward())
}

fn train_a_while(device: &Device) -> Result<()> {
    let layer = nn::Linear::new(64, 32);
    layer.to(device)?;
    let mut opt = Sgd::new(&layer, 0.1);
    (0..6).try_for_each(|_| train(&layer, &mut opt))
}

#[test]
#[ignore = "needs NVRTC, and no other part of CUDA"]
fn a_card_that_is_passed_over_is_explained_in_one_line() {
    let said = on_machine(&[DRIVER], "", || {
        assert!(!Device::best().is_cuda() && !Device::best().is_cuda());
        let (card, blas) = (check("GPU 0"), check("cuBLASLt"));
        assert!(card.is_usable && card.detail.contains("sm_90"));
        assert!(!blas.is_usable && blas.detail.contains("on the CPU"));
        assert!(blas.detail.contains("pip install") && check("NVRTC").is_usable);
        Ok(())
    });
    assert_eq!(said.lines().count(), 1, "{said}");
    assert!(said.contains("using the CPU") && said.contains("nvidia-cublas-cu12"));
}

#[test]
#[ignore = "needs NVRTC, and no other part of CUDA"]
fn a_card_that_is_hidden_is_passed_over_in_silence() {
    let hidden = "IDLE_INIT_STATUS=100 CUDA_VISIBLE_DEVICES=";
    let said = on_machine(&[DRIVER, BLAS], hidden, || {
        assert!(!Device::best().is_cuda());
        Ok(())
    });
    assert_eq!(said, "");
}

#[test]
#[ignore = "needs NVRTC, and no other part of CUDA"]
fn a_rank_whose_driver_fails_does_not_take_the_cpu() {
    let rank = "IDLE_INIT_STATUS=803 RANK=1 WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT=9";
    on_machine(&[DRIVER, BLAS], rank, || {
        let error = World::join().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unavailable);
        let said = error.to_string();
        assert!(said.contains("803") && said.contains("join_on"), "{said}");
        Ok(())
    });
}

#[test]
#[ignore = "needs NVRTC, and no other part of CUDA"]
fn the_toolkits_stub_is_no_driver() {
    on_machine(&["libcuda.so", BLAS], "", || {
        assert!(check("Driver").detail.contains("no CUDA driver"));
        Ok(())
    });
    on_machine(&[DRIVER, BLAS], "IDLE_INIT_STATUS=34", || {
        assert!(check("Driver").detail.contains("`stubs`"));
        Ok(())
    });
}

#[test]
#[ignore = "needs NVRTC, and no other part of CUDA"]
fn each_generation_takes_its_own_libraries_and_precision() {
    for (arch, major, has_fast_bf16) in [(70, 12, false), (75, 13, false), (103, 13, true)] {
        let files = [DRIVER, BLAS, "libcublasLt.so.13"];
        on_machine(
            &files,
            &format!("IDLE_ARCH={arch} IDLE_VERSION=13000"),
            || {
                let blas = check("cuBLASLt").detail;
                assert!(blas.ends_with(&format!("libcublasLt.so.{major}")), "{blas}");
                assert!(check("NCCL").detail.contains("nvidia-nccl-cu12"));
                assert_eq!(check("cuDNN").detail.contains("==9.10.2"), arch == 70);
                let device = Device::cuda(0)?;
                assert_eq!(device.has_fast_bf16(), has_fast_bf16);
                train_a_while(&device)
            },
        );
    }
}

#[test]
#[ignore = "needs NVRTC, and no other part of CUDA"]
fn memory_shared_with_the_host_is_tried_though_the_driver_sees_none_free() {
    for is_shared in [false, true] {
        let card = format!("IDLE_FREE_BYTES=0 IDLE_INTEGRATED={}", u8::from(is_shared));
        on_machine(&[DRIVER, BLAS], &card, || {
            let outcome = Device::cuda(0).and_then(|device| train_a_while(&device));
            let expected = (!is_shared).then_some(ErrorKind::OutOfMemory);
            assert_eq!(outcome.err().map(|error| error.kind()), expected);
            Ok(())
        });
    }
}

#[test]
#[ignore = "needs NVRTC, and no other part of CUDA"]
fn emptying_the_cache_waits_for_another_threads_capture() {
    on_machine(&[DRIVER, BLAS], "IDLE_CAPTURE_MS=300", || {
        let (device, is_done) = (Device::cuda(0)?, AtomicBool::new(false));
        let spare = Tensor::zeros([1 << 20]);
        thread::scope(|scope| {
            scope.spawn(|| {
                let mut held = Vec::from_iter((0..400).map(|_| spare.to(&device).unwrap()));
                while !is_done.load(Ordering::Relaxed) && held.pop().is_some() {
                    device.empty_cache();
                    thread::sleep(std::time::Duration::from_millis(50));
                }
            });
            let outcome = train_a_while(&device);
            is_done.store(true, Ordering::Relaxed);
            outcome
        })
    });
}

#[test]
#[ignore = "needs NVRTC, and no other part of CUDA"]
fn a_product_that_the_library_refuses_is_diagnosed() {
    for algorithms in [0, 1] {
        on_machine(
            &[DRIVER, BLAS],
            &format!("IDLE_ALGORITHMS={algorithms}"),
            || {
                let device = Device::cuda(0)?;
                train_a_while(&device)?;
                let mut findings = device.diagnose().into_iter();
                let finding = findings.find(|finding| finding.cause == Cause::MissingLibrary);
                let is_named =
                    finding.is_some_and(|finding| finding.to_string().contains("cuBLASLt"));
                assert_eq!(is_named, algorithms == 0);
                Ok(())
            },
        );
    }
}

#[test]
#[ignore = "needs NVRTC, and no other part of CUDA"]
fn an_old_cublaslt_is_given_only_what_it_gets_right() {
    let old = "IDLE_BLAS_VERSION=120100";
    on_machine(&[DRIVER, BLAS], &format!("IDLE_ARCH=120 {old}"), || {
        let blas = check("cuBLASLt");
        assert!(!blas.is_usable && blas.detail.contains("its version is 12.1.0"));
        Ok(())
    });
    for (version, has_epilogue) in [(old, false), ("", true)] {
        let said = on_machine(&[DRIVER, BLAS], &format!("IDLE_TELLS=1 {version}"), || {
            let layer = nn::Linear::new(64, 1);
            layer.to(&Device::cuda(0)?)?;
            train(&layer, &mut Sgd::new(&layer, 0.1))
        });
        assert!(
            is_child() || said.contains("a bias") == has_epilogue,
            "{said}"
        );
    }
}

#[test]
#[ignore = "needs NVRTC, and no other part of CUDA"]
fn an_example_takes_bf16_only_where_it_is_fast() {
    for (arch, precision) in [(75, "F32"), (80, "Bf16")] {
        on_machine(&[DRIVER, BLAS], &format!("IDLE_ARCH={arch}"), || {
            let output = example("transformer").args(["--steps", "1"]).output()?;
            let said = String::from_utf8_lossy(&output.stdout);
            assert!(
                said.contains(&format!("on cuda:0, in {precision}")),
                "{said}"
            );
            Ok(())
        });
    }
}
