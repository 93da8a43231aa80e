//! Changing some rows of a buffer costs those rows, and is still all or nothing.

use stepscope::prelude::*;

use crate::common::values;

on_both_devices!(
    a_write_takes_no_copy_of_its_buffer,
    a_failed_step_takes_its_writes_back,
    a_snapshot_keeps_the_old_rows,
    a_bf16_cache_takes_rows_at_any_position,
    the_last_of_repeated_rows_stays,
    no_index_fits_an_empty_dimension,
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

fn a_bf16_cache_takes_rows_at_any_position(device: &Device) -> Result<()> {
    #[eval_step(call)]
    fn keep(cache: &Buffer, at: i64, count: usize) -> Result<f32> {
        let (places, rows) = (step.arange(count) + at, step.ones([2, count, 8]) * at);
        let all = step.buffer(cache).index_copy(1, &places, &rows);
        step.assign(cache, &all);
        let total = all.sum().detach();
        drop(all);
        step.flush()?;
        total.item()
    }
    let zeros = Tensor::zeros([2, ROWS, 8]).to_dtype(DType::Bf16);
    let cache = Buffer::new({ zeros }.to(device)?);
    device.reset_peak();
    let before = device.memory().allocated;
    let mut total = 0.0;
    for at in 1..6 {
        total += 16.0 * at as f32;
        assert_eq!(keep(&cache, at, 1)?, total);
    }
    assert_eq!(keep(&cache, 6, 2)?, total + 192.0);
    let error = keep(&cache, ROWS as i64 - 1, 2).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::BadIndex);
    let memory = device.memory();
    assert!(memory.peak_allocated - before < ROWS * 4, "{memory}");
    let kept = values(&cache.snapshot().i((1, .., 3)));
    assert_eq!(kept[..8], [0.0, 1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 6.0]);
    assert!(kept[8..].iter().all(|element| *element == 0.0));
    Ok(())
}

fn the_last_of_repeated_rows_stays(device: &Device) -> Result<()> {
    #[train_step(call)]
    fn copy(base: &Param, source: &Param, indices: &Tensor) -> [Tensor; 3] {
        let result = step.param(base).index_copy(0, indices, source);
        let grads = (&result * 2.0).sum().backward();
        let [base, source] = [base, source].map(|param| grads.of(param).unwrap().detach());
        [result.detach(), base, source]
    }
    const LEN: usize = 211;
    for count in [1, 2, 128, 129, 256, 257, 5000] {
        let indices = Vec::from_iter((0..count).map(|i| (i * i + i / 7) % LEN));
        let (mut result, mut base, mut source) =
            (vec![-1.0; LEN], vec![2.0; LEN], vec![0.0; count]);
        for (pick, index) in indices.iter().enumerate() {
            (result[*index], base[*index]) = (pick as f64, 0.0);
        }
        for pick in result.iter().filter(|pick| **pick >= 0.0) {
            source[*pick as usize] = 2.0;
        }
        let params = (
            Param::new(Tensor::full([LEN], -1.0)),
            Param::new(Tensor::arange(count).to_dtype(DType::F32)),
        );
        params.to(device)?;
        let indices =
            Tensor::from_vec(indices.iter().map(|index| *index as i64).collect(), [count]);
        let actual = copy(&params.0, &params.1, &indices);
        assert_eq!(
            actual.each_ref().map(values),
            [result, base, source],
            "{count}"
        );
    }
    Ok(())
}

fn no_index_fits_an_empty_dimension(device: &Device) -> Result<()> {
    #[eval_step(call)]
    fn copy(empty: &Buffer, count: usize) -> Result<Vec<f32>> {
        let (places, rows) = (step.arange(count), step.ones([count, 3]));
        step.buffer(empty).index_copy(0, places, rows).to_vec()
    }
    let empty = Buffer::new(Tensor::zeros([0, 3]).to(device)?);
    assert!(copy(&empty, 0)?.is_empty());
    assert_eq!(copy(&empty, 1).unwrap_err().kind(), ErrorKind::BadIndex);
    Ok(())
}
