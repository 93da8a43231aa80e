//! Programs of several threads on the CPU at once.

use std::{thread, time::Duration};

use super::in_own_process;
use crate::prelude::*;

/// It is one program, which leaves nothing in the arena.
#[eval_step]
fn evaluate(layer: &nn::Linear, x: &Tensor, depth: usize) -> Tensor {
    let hidden = (0..depth).fold(step.input(x), |h, _| layer.forward(&h).tanh());
    hidden.sum().detach()
}

fn score(layer: &nn::Linear, x: &Tensor, depth: usize) -> Result<f32> {
    evaluate(layer, x, depth).item()
}

/// Whether `small` begins and ends while the one program of `large` holds its part of the arena.
/// That is made longer until it does.
fn overlaps(large: impl Fn(usize) + Sync, small: impl Fn()) -> Result<bool> {
    let pool = Device::cpu().open()?.pool.clone();
    let is_running = || !pool.allocator().arena_occupied().is_empty();
    Ok((0..11).any(|doublings| {
        thread::scope(|scope| {
            let other = scope.spawn(|| large(1 << doublings));
            while !is_running() && !other.is_finished() {
                thread::yield_now();
            }
            let was_running = is_running();
            small();
            was_running && is_running()
        })
    }))
}

#[test]
fn ops_and_eval_steps_finish_while_another_threads_program_runs() -> Result<()> {
    in_own_process(|| {
        let layer = nn::Linear::new(64, 64);
        let (many, few) = (Tensor::randn([512, 64]), Tensor::randn([2, 64]));
        let alone = score(&layer, &few, 2)?;
        let large = |depth| assert!(score(&layer, &many, depth).unwrap().is_finite());
        let add = || assert_eq!((Tensor::ones([4]) + 1.0).sum().item().unwrap(), 8.0);
        assert!(overlaps(large, add)?);
        let request = || assert_eq!(score(&layer, &few, 2).unwrap(), alone);
        assert!(overlaps(large, request)?);
        Ok(())
    })
}

#[test]
fn work_that_fits_alone_waits_for_the_memory_of_a_running_program() -> Result<()> {
    in_own_process(|| {
        const LIMIT: usize = 1 << 20;
        let (layer, x) = (nn::Linear::new(64, 64), Tensor::randn([256, 64]));
        let alone = score(&layer, &x, 2)?;
        let (device, pool) = (Device::cpu(), Device::cpu().open()?.pool.clone());
        device.set_memory_limit(Some(LIMIT));
        let step = || assert_eq!(score(&layer, &x, 2).unwrap(), alone);
        let tensor = || {
            assert!(
                Tensor::from_vec(vec![1_u8; 1 << 16], [1 << 16])
                    .to_vec::<u8>()
                    .is_ok()
            )
        };
        for work in [&step as &(dyn Fn() + Sync), &tensor] {
            let mut turn = pool.turn();
            turn.start_placing();
            let room = LIMIT - pool.allocator().heap_need([], &[]);
            let lease = pool.lease(room, &[])?;
            turn.start_running();
            thread::scope(|scope| {
                let other = scope.spawn(work);
                thread::sleep(Duration::from_millis(50));
                assert!(!other.is_finished());
                drop((lease, turn));
            });
        }
        Ok(())
    })
}

/// It reads its loss first, so the backward pass inherits values in the arena.
#[train_step]
fn learn(layer: &nn::Linear, opt: &mut AdamW, x: &Tensor) -> Result<f32> {
    let hidden = (0..3).fold(step.input(x), |h, _| layer.forward(&h).tanh());
    let loss = hidden.sqr().mean();
    let seen = loss.item()?;
    opt.step(loss.backward())?;
    Ok(seen)
}

#[test]
fn threads_get_the_results_and_failures_that_they_get_alone_within_any_limit() -> Result<()> {
    in_own_process(|| {
        let (device, start) = (Device::cpu(), nn::Linear::new(16, 16));
        let x = Tensor::randn([1024, 16]);
        let work = |thread: usize| -> Result<Vec<f32>> {
            let (layer, mut seen) = (start.deep_copy(), Vec::new());
            let mut opt = AdamW::new(&layer, 0.01);
            for round in 0..12 {
                seen.push(score(&start, &x, 1 + (thread + round) % 3)?);
                seen.push(learn(&layer, &mut opt, &x.narrow(0, 0, 16 + 8 * thread))?);
                let rows = Tensor::full([1], 1023 + thread % 2).to_dtype(DType::I64) + 0;
                let picked = x.index_select(0, &rows).sum().item();
                assert_eq!(picked.is_err(), thread % 2 == 1);
            }
            Ok(seen)
        };
        let alone = (0..4).map(work).collect::<Result<Vec<_>>>()?;
        // It leaves room for what the threads hold between programs, but not for two large ones.
        let tight = device.memory().peak_reserved + (96 << 10);
        for limit in [None, Some(tight)] {
            device.set_memory_limit(limit);
            device.reset_peak();
            let together = thread::scope(|scope| {
                let threads = [0, 1, 2, 3].map(|thread| scope.spawn(move || work(thread)));
                threads.map(|thread| thread.join().unwrap().unwrap())
            });
            assert_eq!(together[..], alone);
            let memory = device.memory();
            assert!(memory.peak_allocated <= memory.peak_reserved);
            assert!(memory.peak_reserved <= limit.unwrap_or(usize::MAX));
        }
        Ok(())
    })
}
