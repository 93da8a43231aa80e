//! Updates of some rows of a table: the same numbers as any other way, for the cost of those rows.

use stepscope::prelude::*;

use crate::{
    common::{alone, are_close, assert_close, values, weights},
    fixture::{everything, make, pattern, pytorch},
};

on_both_devices!(
    a_sparse_table_matches_sparse_adam,
    rows_give_what_the_whole_gradient_does,
    an_update_takes_memory_for_its_picks,
    a_failed_step_leaves_the_rows,
    the_bf16_copy_follows_the_rows,
    a_users_own_update_costs_its_rows,
);

const ROWS: usize = 1 << 13;
const WIDTH: usize = 9;

fn table(is_sparse: bool, device: &Device) -> Result<[Param; 2]> {
    let table = nn::Embedding::from_param(Param::new(pattern([ROWS, WIDTH], 0).to(device)?));
    let table = if is_sparse { table.sparse() } else { table };
    Ok([table.weight, Param::new(pattern([WIDTH], 1).to(device)?)])
}

/// Many of them repeat.
fn picks(count: usize, number: usize) -> Tensor {
    let rows = (0..count).map(|i| ((i * i + number) % 97 * 83 % ROWS) as i64);
    Tensor::from_vec(rows.collect(), [count])
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Way {
    Lookups,
    /// The gradient is computed whole, in three ways.
    Read,
    Summed,
    Tied,
}

#[train_step(call)]
fn update(params: &[Param], opt: &mut dyn Optimizer, picks: &Tensor, way: Way) -> Result<()> {
    let picks = step.input(picks);
    let mut loss = (picks.embedding(&params[0]) * &params[1]).sin().sum();
    if picks.numel().is_multiple_of(2) {
        loss += picks
            .narrow(0, 0, 2)
            .reshape([2, 1])
            .embedding(&params[0])
            .sum();
    }
    if way == Way::Tied {
        loss += step.param(&params[0]).sum() * 0.0;
    }
    let mut grads = loss.backward();
    if way == Way::Read {
        assert!(grads.norm().item()? > 0.0);
    } else if way == Way::Summed {
        let mut sum = GradSum::new();
        sum.add(grads, 1)?;
        grads = sum.take(step);
    }
    opt.step(grads)
}

fn a_sparse_table_matches_sparse_adam(device: &Device) -> Result<()> {
    #[train_step]
    fn train(table: &nn::Embedding, opt: &mut Adam) -> Result<()> {
        for (number, picks) in [[1_i64, 5, 1, 2], [0, 5, 7, 7], [1, 2, 3, 3]]
            .iter()
            .enumerate()
        {
            let rows = table.forward(&step.input(Tensor::from_slice(picks, [4])));
            opt.step((rows * pattern([4, 2], number + 1)).sin().sum().backward())?;
        }
        Ok(())
    }
    // The small one is updated in one pass, and the large one by its picks.
    for rows in [8, 1 << 15] {
        let table = nn::Embedding::from_param(Param::new(pattern([rows, 2], 0)));
        let table = table.padding_idx(2).sparse().deep_copy();
        table.to(device)?;
        let (before, mut opt) = (weights(&table), Adam::new(&table, 0.05).eps(1e-12));
        train(&table, &mut opt)?;
        let actual = everything(&table, &opt);
        for (name, expected) in pytorch("sparse_adam") {
            assert_close(&actual[&name][..16], &expected, 1e-6);
        }
        assert!(actual["weight"][16..] == before[16..]);
    }
    Ok(())
}

fn rows_give_what_the_whole_gradient_does(device: &Device) -> Result<()> {
    let run = |case: &str, way| -> Result<_> {
        let params = table(!case.starts_with("plain"), device)?;
        let mut opt = match case {
            "plain" => Box::new(Sgd::new(&params, 0.5).clip_norm(1)),
            "plain_decay" => Box::new(Sgd::new(&params, 0.5).weight_decay(0.1)),
            _ => make(case, &params),
        };
        for (number, count) in [1, 30, 301, 600, 301].into_iter().enumerate() {
            update(&params, &mut opt, &picks(count, number), way)?;
        }
        Ok(everything(&params, &opt))
    };
    let start = values(&pattern([ROWS, WIDTH], 0));
    for case in [
        "plain",
        "plain_decay",
        "sgd_momentum",
        "adamw_set",
        "rms_prop_set",
    ] {
        let expected = run(case, Way::Lookups)?;
        // Row 1 is never picked, and row 0 is.
        assert_eq!(expected["0"][WIDTH] == start[WIDTH], case != "plain_decay");
        assert_ne!(expected["0"][0], start[0]);
        for way in [Way::Read, Way::Summed, Way::Tied] {
            for (name, actual) in run(case, way)? {
                assert!(
                    are_close(&actual, &expected[&name], 1e-4),
                    "{case} {way:?} `{name}`"
                );
            }
        }
    }
    Ok(())
}

/// What `work` takes beyond what is held before it, as a share of the table.
fn peak(device: &Device, work: impl FnOnce() -> Result<()>) -> Result<f64> {
    device.reset_peak();
    let before = device.memory().allocated;
    work()?;
    Ok((device.memory().peak_allocated - before) as f64 / (4 * 64 * ROWS * WIDTH) as f64)
}

fn large_table(device: &Device) -> Result<[Param; 2]> {
    let table = Param::new(Tensor::ones([64 * ROWS, WIDTH]).to(device)?);
    let scale = Param::new(pattern([WIDTH], 1).to(device)?);
    Ok([nn::Embedding::from_param(table).sparse().weight, scale])
}

fn an_update_takes_memory_for_its_picks(device: &Device) -> Result<()> {
    for (case, moments, precision) in [
        ("adamw_set", 2.0, Precision::Bf16),
        ("sgd", 0.0, Precision::Bf16),
        ("adamw_set", 2.0, Precision::F32),
        ("sgd", 0.0, Precision::F32),
    ] {
        device.set_precision(precision);
        let params = large_table(device)?;
        let mut opt = make(case, &params);
        for grown in [moments, 0.0] {
            let peak = peak(device, || {
                update(&params, &mut opt, &picks(600, 0), Way::Lookups)
            })?;
            assert!(peak < grown + 0.02, "{case} took {peak} tables");
        }
    }
    Ok(())
}

fn a_failed_step_leaves_the_rows(device: &Device) -> Result<()> {
    #[train_step(call)]
    fn risky(table: &Param, opt: &mut dyn Optimizer, shift: usize, scale: f32) -> Result<()> {
        let rows = (step.arange(300).remainder(2) + shift).embedding(table);
        opt.step((rows * scale).sum().backward())?;
        step.flush()
    }
    for case in ["sgd", "adamw"] {
        let params = table(true, device)?;
        let mut opt = make(case, &params);
        risky(&params[0], &mut opt, 0, 1.0)?;
        let before = everything(&params, &opt);
        // Each pick's gradient is finite at the second scale, and their sum is not.
        for (shift, scale, kind) in [
            (0, f32::NAN, ErrorKind::Nan),
            (0, 1e37, ErrorKind::Nan),
            (ROWS - 1, 1.0, ErrorKind::BadIndex),
        ] {
            assert_eq!(
                risky(&params[0], &mut opt, shift, scale)
                    .unwrap_err()
                    .kind(),
                kind
            );
            assert!(everything(&params, &opt) == before, "{case}");
        }
    }
    Ok(())
}

fn the_bf16_copy_follows_the_rows(device: &Device) -> Result<()> {
    /// A product gives the table a copy, which later updates keep.
    #[eval_step(call)]
    fn seen(table: &Param) -> Tensor {
        step.arange(WIDTH)
            .one_hot(WIDTH)
            .linear(table)
            .transpose(0, 1)
            .detach()
    }
    device.set_precision(Precision::Bf16);
    for case in ["sgd", "adamw"] {
        let params = table(true, device)?;
        let mut opt = make(case, &params);
        for number in 0..3 {
            update(&params, &mut opt, &picks(200, number), Way::Lookups)?;
            let rounded = values(&params[0].snapshot().to_dtype(DType::Bf16));
            assert!(values(&seen(&params[0])) == rounded, "{case}");
        }
    }
    device.set_precision(Precision::F32);
    Ok(())
}

fn a_users_own_update_costs_its_rows(device: &Device) -> Result<()> {
    #[train_step(call)]
    fn descend(table: &Param, rate: f32) -> Result<()> {
        let picks = step.arange(3).remainder(2);
        let rows = step.param(table).index_select(0, &picks);
        let change = rows.sum().grad(&rows) * -rate;
        step.assign(table, step.param(table).index_add(0, &picks, change));
        step.flush()
    }
    let [table, _] = large_table(device)?;
    let masked = table.snapshot().slice_scatter(
        Tensor::full([1, 1], f32::NEG_INFINITY).expand([1, WIDTH]),
        0,
        1,
    );
    table.set(masked);
    let taken = peak(device, || descend(&table, 0.25))?;
    assert!(taken < 0.02, "it took {taken} tables");
    assert_eq!(descend(&table, 3e38).unwrap_err().kind(), ErrorKind::Nan);
    assert_eq!(
        values(&table.snapshot().i((..3, 0))),
        [0.5, f64::NEG_INFINITY, 1.0]
    );
    Ok(())
}

#[test]
fn rules_of_whole_matrices_refuse_a_sparse_table() -> Result<()> {
    let _alone = alone();
    let params = table(true, &Device::cpu())?;
    for case in ["adafactor", "muon"] {
        let error = update(
            &params,
            &mut make(case, &params[..1]),
            &picks(3, 0),
            Way::Lookups,
        );
        let error = error.unwrap_err().to_string();
        assert!(error.contains("`0` is a sparse table"), "{error}");
    }
    Ok(())
}
