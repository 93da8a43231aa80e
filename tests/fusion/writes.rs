//! Changing some rows of a buffer costs those rows, and is still all or nothing.

use stepscope::prelude::*;

use crate::common::values;

on_both_devices!(
    a_write_takes_no_copy_of_its_buffer,
    a_failed_step_takes_its_writes_back,
    a_snapshot_keeps_the_old_rows,
);

const ROWS: usize = 1 << 16;

/// Writes a row of ones at `at`, adds to rows 0 and 1, and sums the result. Then it looks up `index`.
#[eval_step(call)]
fn write(cache: &Buffer, at: usize, index: i64) -> Tensor {
    let written = step.buffer(cache).slice_scatter(step.ones([1, 16]), 0, at);
    let written = written.index_add(0, step.arange(3).remainder(2), step.ones([3, 16]));
    step.assign(cache, &written);
    written
        .sum_dim(0, false)
        .index_select(0, step.arange(1) + index)
        .detach()
}

fn column(cache: &Tensor) -> Vec<f64> {
    values(&cache.i((..4, 5)))
}

fn a_write_takes_no_copy_of_its_buffer(device: &Device) -> Result<()> {
    let cache = Buffer::new(Tensor::zeros([ROWS, 16]).to(device)?);
    device.reset_peak();
    let before = device.memory().allocated;
    assert_eq!(write(&cache, 3, 0).item()?, 4.0);
    assert_eq!(write(&cache, 1, 0).item()?, 7.0);
    assert!(
        device.memory().peak_allocated - before < ROWS * 16,
        "{}",
        device.memory()
    );
    assert_eq!(column(&cache.snapshot()), [4.0, 2.0, 0.0, 1.0]);
    Ok(())
}

fn a_failed_step_takes_its_writes_back(device: &Device) -> Result<()> {
    #[eval_step(call)]
    fn spoilt(cache: &Buffer, row: i64, index: i64) -> Result<()> {
        let written = step.buffer(cache).slice_scatter(step.ones([2, 16]), 0, 1);
        let written = written.index_add(0, step.arange(2) * row, step.ones([2, 16]));
        step.assign(cache, &written);
        let _kept = written
            .sum_dim(0, false)
            .index_select(0, step.arange(1) + index)
            .detach();
        drop(written);
        step.flush()
    }
    let cache = Buffer::new((Tensor::zeros([ROWS, 16]) + 5.0).to(device)?);
    for (row, index) in [(2, 16), (-1, 0)] {
        assert_eq!(
            spoilt(&cache, row, index).unwrap_err().kind(),
            ErrorKind::BadIndex
        );
        assert!(
            values(&cache.snapshot())
                .iter()
                .all(|element| *element == 5.0)
        );
    }
    spoilt(&cache, 2, 0)?;
    assert_eq!(column(&cache.snapshot()), [6.0, 1.0, 2.0, 5.0]);
    Ok(())
}

fn a_snapshot_keeps_the_old_rows(device: &Device) -> Result<()> {
    let cache = Buffer::new(Tensor::zeros([ROWS, 16]).to(device)?);
    let snapshot = cache.snapshot();
    assert_eq!(write(&cache, 2, 0).item()?, 4.0);
    assert_eq!(column(&snapshot), [0.0; 4]);
    assert_eq!(column(&cache.snapshot()), [2.0, 1.0, 1.0, 0.0]);
    Ok(())
}
