//! Factors that are views, have odd sizes or are rows of a table.

use stepscope::prelude::*;

use crate::{common::*, harness::*};

on_both_devices!(
    transposes_and_broadcasts_cost_no_copy,
    slices_are_read_where_they_are,
    a_small_slice_does_not_keep_its_source,
    large_products_of_odd_sizes_are_padded,
    a_lookup_rounds_only_its_rows
);

fn transposes_and_broadcasts_cost_no_copy(device: &Device) -> Result<()> {
    for reads in [false, true] {
        let trial = Trial {
            reads,
            ..Trial::on(device)
        };
        let programs = trial.check(&[&[3, 7, 5], &[3, 9, 5], &[2, 7]], |way, x| {
            way.matmul(&x[2], &way.matmul(&x[0], &x[1].tanh().transpose(1, 2)))
        })?;
        programs.have(&[("= slice(", 0), ("[3, 2, 7] = Cast(", 0), ("= matmul(", 6)]);
    }
    Ok(())
}

fn slices_are_read_where_they_are(device: &Device) -> Result<()> {
    let programs = Trial::on(device).check(&[&[5, 3, 11], &[9, 13]], |way, x| {
        way.linear(
            &x[0].select(1, 0).narrow(1, 4, 7),
            &x[1].narrow(0, 4, 3).narrow(1, 4, 7),
        )
    })?;
    programs.have(&[("= slice(", 0)]);
    // This one does not start at a multiple of 16 bytes.
    let programs = Trial::on(device).check(&[&[5, 11], &[3, 7]], |way, x| {
        way.linear(&x[0].narrow(1, 3, 7), &x[1])
    })?;
    programs.have(&[("= slice(", 1)]);
    Ok(())
}

fn a_small_slice_does_not_keep_its_source(device: &Device) -> Result<()> {
    const BYTES: usize = 64 << 20;
    #[train_step(call)]
    fn train(weight: &Param) -> Tensor {
        let mut total = step.param(weight).sum();
        for _ in 0..8 {
            let large = step.ones([BYTES / 4 / 1024, 32, 32]).softmax(0);
            total = &total + large.select(0, 0).linear(weight).sum();
        }
        total.backward().of(weight).unwrap().detach()
    }
    let weight = Param::new(Tensor::ones([32, 32]).to(device)?);
    let plan = device.plan(|| drop(train(&weight)))?;
    assert!(plan.activations < 3 * BYTES, "{plan}");
    Ok(())
}

fn large_products_of_odd_sizes_are_padded(device: &Device) -> Result<()> {
    #[eval_step]
    fn multiply(a: &Tensor, b: &Tensor, bias: &Param) -> Tensor {
        let bias = step.param(bias);
        let a = step.input(a).narrow(1, 8, a.size(1) - 8).t();
        a.affine(b, bias).detach()
    }
    let [m, n, k] = [1301, 1303, 1202];
    // Small integers make every sum exact, so a random vector checks them all.
    let draw = |shape: &[usize]| {
        Tensor::randint(-1..2, shape)
            .to_dtype(DType::Bf16)
            .to(device)
    };
    let (a, b, bias, probe) = (
        draw(&[k, m + 8])?,
        draw(&[n, k])?,
        draw(&[n])?,
        values(&draw(&[n])?),
    );
    let (product, programs) = programs_of(device, Precision::F32, || {
        Ok(multiply(&a, &b, &Param::new(bias.clone())))
    })?;
    programs.have(&[("bf16 [1304, 1304] = matmul(", 1)]);
    let dot = |row: &[f64]| row.iter().zip(&probe).map(|(x, y)| x * y).sum::<f64>();
    let (a, b) = (values(&a), values(&b));
    let mut expected = vec![dot(&values(&bias)); m];
    for term in 0..k {
        let weight: f64 = (0..n).map(|j| b[j * k + term] * probe[j]).sum();
        (0..m).for_each(|i| expected[i] += a[term * (m + 8) + 8 + i] * weight);
    }
    assert_eq!(
        Vec::from_iter(values(&product).chunks(n).map(dot)),
        expected
    );
    Ok(())
}

fn a_lookup_rounds_only_its_rows(device: &Device) -> Result<()> {
    #[train_step(call)]
    fn look(table: &Param, indices: &Tensor, learns: bool) -> (Tensor, Option<Tensor>) {
        let rows = step.input(indices).embedding(table);
        let gradient = match learns {
            true => rows
                .sum()
                .backward()
                .of(table)
                .map(|gradient| gradient.detach()),
            false => None,
        };
        (rows.detach(), gradient)
    }
    let weights = Tensor::randn([1 << 14, 32]).to(device)?;
    let indices = Tensor::from_vec(vec![7_i64, 3, 7], [3]);
    let table = Param::new(weights.clone());
    device.reset_peak();
    let before = device.memory().allocated;
    let ((rows, _), _) = programs_of(device, Precision::Bf16, || {
        Ok(look(&table, &indices, false))
    })?;
    assert!(device.memory().peak_allocated < before + (1 << 19));
    assert_eq!(rows.dtype(), DType::Bf16);
    assert_eq!(
        values(&rows),
        values(&weights.index_select(0, &indices).to_dtype(DType::Bf16))
    );

    let ((_, gradient), _) =
        programs_of(device, Precision::Bf16, || Ok(look(&table, &indices, true)))?;
    let gradient = gradient.unwrap();
    assert_eq!(
        (gradient.dtype(), gradient.sum().item()?),
        (DType::F32, 96.0)
    );
    assert_eq!(
        values(&gradient.select(1, 5))[..8],
        [0.0, 0.0, 0.0, 1.0, 0.0, 0.0, 0.0, 2.0]
    );
    Ok(())
}
