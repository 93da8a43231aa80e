//! Rows in groups, against a product for each group.

use stepscope::prelude::*;

use crate::{
    common::{alone, assert_close, panic_message},
    masks::{below, outcomes, param},
};

fn one_by_one<'s>(x: &Var<'s>, weights: &Var<'s>, counts: &[usize]) -> Var<'s> {
    let taken: usize = counts.iter().sum();
    let groups = x.slice(0, ..taken).split_sizes(counts, 0);
    let each = groups
        .iter()
        .enumerate()
        .map(|(group, rows)| rows.linear(weights.select(0, group)));
    Var::cat(&Vec::from_iter(each), 0).pad([0, 0, 0, x.size(0) - taken], 0.0)
}

fn random_groups_match_separate_products(device: &Device) -> Result<()> {
    for number in 0..if device.is_cuda() { 4 } else { 60 } {
        let counts =
            Vec::from_iter((0..1 + below(5)).map(|_| below(2) * below([4, 700][number % 2])));
        let (rows, inputs, outputs) = (
            counts.iter().sum::<usize>() + below(2) * 3,
            1 + below(40),
            1 + below(40),
        );
        let ends = Tensor::from_vec(
            Vec::from_iter(counts.iter().map(|count| *count as i32)),
            [counts.len()],
        )
        .cumsum(0);
        let shapes = [&[rows, inputs][..], &[counts.len(), outputs, inputs]];
        let params = [
            param(shapes[0], DType::F64, device)?,
            param(shapes[1], DType::F64, device)?,
        ];
        for order in [1, 2] {
            let run = |is_grouped| {
                outcomes(&params, false, &|x| {
                    let y = match is_grouped {
                        true => x[0].grouped_linear(&x[1], &ends),
                        false => one_by_one(&x[0], &x[1], &counts),
                    };
                    if order == 1 {
                        y
                    } else {
                        y.sqr().sum().grad(&x[1])
                    }
                })
            };
            assert_close(&run(true)?, &run(false)?, 1e-9);
        }
    }
    Ok(())
}

#[train_step(call)]
fn learn(weights: &Param, opt: &mut Sgd, ends: [i64; 2]) -> Result<f32> {
    let y = step
        .ones([4, 8])
        .grouped_linear(weights, Tensor::from_vec(ends.to_vec(), [2]));
    opt.step(y.sum().backward())?;
    y.sum().item()
}

fn bad_ends_change_nothing(device: &Device) -> Result<()> {
    device.set_precision(Precision::Bf16);
    let weights = Param::new(Tensor::ones([2, 8, 8]).to(device)?);
    let mut opt = Sgd::new(&weights, 0.125);
    for ends in [[3, 1], [-1, 4], [2, 5]] {
        let error = learn(&weights, &mut opt, ends).unwrap_err();
        assert!(
            error.kind() == ErrorKind::BadIndex && error.to_string().contains("cumsum"),
            "{error}"
        );
    }
    assert_eq!(learn(&weights, &mut opt, [1, 4])?, 256.0);
    assert_eq!(
        weights.snapshot().mean_dim([1, 2], false).to_vec::<f32>()?,
        [0.875, 0.625]
    );
    device.set_precision(Precision::F32);
    Ok(())
}

on_both_devices!(
    random_groups_match_separate_products,
    bad_ends_change_nothing
);

#[test]
fn mistaken_shapes_are_named() {
    let _alone = alone();
    let (x, ends) = (Tensor::zeros([4, 3]), Tensor::arange(2));
    let said = |weights: &[usize], ends: &Tensor| {
        panic_message(|| x.grouped_linear(Tensor::zeros(weights), ends))
    };
    assert!(said(&[2, 3, 5], &ends).contains("[groups, outputs, inputs]"));
    assert!(said(&[3, 5, 3], &ends).contains("3 groups need as many integer ends"));
    assert!(said(&[2, 5, 3], &Tensor::zeros([2])).contains("integer ends"));
}
