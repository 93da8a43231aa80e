//! Biases that are computed from positions: their values and gradients, and their memory.

use stepscope::prelude::*;

use crate::{
    common::{alone, assert_close},
    masks::{outcomes, param, weighted},
};

const HEADS: usize = 4;

/// From a table `[32, HEADS]` and a length.
type Bias = for<'s> fn(&Var<'s>, usize) -> Var<'s>;

/// How far each key lies after each query.
fn distances<'s>(like: &Var<'s>, length: usize) -> Var<'s> {
    let positions = like.step().arange(length);
    positions.unsqueeze(0) - positions.unsqueeze(1)
}

const BIASES: [(&str, Bias); 7] = [
    ("ALiBi, with learned slopes", |table, length| {
        table.select(0, 0).reshape([HEADS, 1, 1]).abs() * -distances(table, length).abs() / 50.0
    }),
    ("T5", |table, length| {
        let distance = distances(table, length);
        let (side, near) = (distance.gt(0).to_dtype(DType::I64) * 16, distance.abs());
        let far = (near.to_dtype(DType::F32) / 8.0).log() / 15.9_f64.ln() * 8.0;
        let far = (far.to_dtype(DType::I64) + 8).minimum(near.full_like(15));
        let buckets = side + near.where_(near.lt(8), far);
        buckets.embedding(table).permute([2, 0, 1]).unsqueeze(0)
    }),
    ("clipped, by head", |table, length| {
        table
            .t()
            .index_select(1, distances(table, length).clamp(-16, 15) + 16)
    }),
    ("a band", |table, length| {
        let zeros = table.step().zeros([length, length]);
        zeros.masked_fill(distances(table, length).abs().gt(40), f32::NEG_INFINITY)
    }),
    ("two terms, with a free first key", |table, length| {
        let far = distances(table, length)
            .slice(1, 1..)
            .abs()
            .to_dtype(table.dtype());
        let [scale, rate] = [0, 1].map(|row| table.select(0, row).reshape([HEADS, 1, 1]).abs());
        (-scale * (rate * far).log1p()).pad([1, 0], 0.0)
    }),
    ("by an image's row and column", |table, length| {
        let (step, width) = (table.step(), if length % 10 == 0 { 10 } else { 128 });
        let apart = |keys| (step.arange(length).unsqueeze(1) - step.arange(keys)).remainder(32);
        let [rows, columns] =
            [length / width, width].map(|keys| table.t().index_select(1, apart(keys)));
        (rows.unsqueeze(3) + columns.unsqueeze(2)).reshape([HEADS, length, length])
    }),
    ("a triangle", |table, length| {
        table.step().full([length, length], -1e9).triu(1) + table.i((0, 0))
    }),
];

/// Two layers that share the bias, which is still held when the loss is read.
fn layers<'s>(x: &[Var<'s>], bias: Bias, is_fused: bool, reads: bool) -> Var<'s> {
    let bias = bias(&x[1], x[0].size(2));
    let layer = |y: &Var<'s>| match is_fused {
        true => y.attention(&x[0], y, Mask::none().with_bias(&bias)),
        false => weighted(&(y.matmul(x[0].t()) / (y.size(3) as f64).sqrt() + &bias), y),
    };
    let y = layer(&layer(&x[0]));
    if reads {
        y.sum().item().unwrap();
    }
    y
}

fn computed_biases_match_plain_ops(device: &Device) -> Result<()> {
    // The longer one's gradient is taken in tiles.
    for (batch, length) in [(1, 70), (3, 610)]
        .into_iter()
        .skip(usize::from(device.is_cuda()))
    {
        let params = [
            param(&[batch, HEADS, length, 2], DType::F64, device)?,
            param(&[32, HEADS], DType::F64, device)?,
        ];
        for (name, bias) in BIASES {
            let expected = outcomes(&params, false, &|x| layers(x, bias, false, false))?;
            for reads in [false, true] {
                println!("{name} at {length}, {reads}");
                let actual = outcomes(&params, reads, &|x| layers(x, bias, true, reads))?;
                assert_close(&actual, &expected, 1e-8);
            }
        }
    }
    Ok(())
}

fn a_computed_bias_meets_tensor_cores(device: &Device) -> Result<()> {
    let params = [
        param(&[2, HEADS, 150, 16], DType::Bf16, device)?,
        param(&[32, HEADS], DType::F32, device)?,
    ];
    let wide = [&params[0], &params[1]].map(|own| Param::new(own.snapshot().to_dtype(DType::F32)));
    let [actual, expected] = [(&params, true), (&wide, false)].map(|(params, is_fused)| {
        outcomes(params, false, &|x| layers(x, BIASES[1].1, is_fused, false))
    });
    let [actual, expected] =
        [actual?, expected?].map(|all| Tensor::from_vec(all.clone(), [all.len()]));
    assert!(((actual - &expected).norm() / expected.norm()).item()? < 0.03);
    Ok(())
}

fn a_bias_can_still_be_read_and_its_indices_are_checked(device: &Device) -> Result<()> {
    #[eval_step(call)]
    fn corner(x: &Param, table: &Param, reach: i64) -> Result<[f32; 2]> {
        let (x, table) = (step.param(x), step.param(table));
        let bias = table
            .t()
            .index_select(1, distances(&x, 40).clamp(-16, reach) + 16);
        x.attention(&x, &x, Mask::none().with_bias(&bias))
            .sum()
            .item()?;
        Ok([bias.i((1, 0, 39)).item()?, table.i((31, 1)).item()?])
    }
    let (x, table) = (
        param(&[1, HEADS, 40, 2], DType::F32, device)?,
        param(&[32, HEADS], DType::F32, device)?,
    );
    let [actual, expected] = corner(&x, &table, 15)?;
    assert_eq!(actual, expected);
    assert_eq!(
        corner(&x, &table, 16).unwrap_err().kind(),
        ErrorKind::BadIndex
    );
    Ok(())
}

on_both_devices!(
    computed_biases_match_plain_ops,
    a_computed_bias_meets_tensor_cores,
    a_bias_can_still_be_read_and_its_indices_are_checked,
);

#[train_step(call)]
fn learn(params: &[Param], opt: &mut Sgd, bias: Bias, reads: bool) -> Result<()> {
    let x = [step.param(&params[0]), step.param(&params[1])];
    opt.step(layers(&x, bias, true, reads).sum().backward())
}

#[test]
fn computed_biases_take_linear_memory() -> Result<()> {
    const LENGTH: usize = 16_384;
    let _alone = alone();
    for (name, bias) in BIASES {
        for reads in [false, true] {
            let plan = Device::cpu().plan(|| {
                let shapes = [&[1, HEADS, LENGTH, 64][..], &[32, HEADS]];
                let params = Vec::from(shapes.map(|shape| Param::new(Tensor::zeros(shape))));
                learn(&params, &mut Sgd::new(&params, 0.1), bias, reads)
            })?;
            // Even a bool for each score of one head would be 256 MiB more.
            assert!(plan.peak < 330 << 20, "{name}, {reads}: {plan}");
        }
    }
    Ok(())
}
