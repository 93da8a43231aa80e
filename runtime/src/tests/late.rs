//! What only a device that queues work shows. Each test has a process, and so the device, to itself.

use std::thread;

use super::in_own_process;
use crate::prelude::*;

fn index(index: i64, device: &Device) -> Result<Tensor> {
    Tensor::from_vec(vec![index], [1]).to(device)
}

#[train_step]
fn add_one(table: &Param, opt: &mut Sgd, row: &Tensor) -> Result<Tensor> {
    let rows = step.input(row).embedding(table);
    opt.step((-&rows).sum().backward())?;
    Ok(rows.detach())
}

#[test]
fn a_late_fault_names_its_step_and_cancels_no_other() -> Result<()> {
    in_own_process(|| {
        let device = Device::fake();
        let table = Param::new(Tensor::zeros([4, 1]).to(&device)?);
        let (mut opt, mut outcomes) = (Sgd::new(&table, 1.0), Vec::new());
        for row in [0, 4, 0, 0, 0, 0] {
            outcomes.push(add_one(&table, &mut opt, &index(row, &device)?));
        }
        let failed = Vec::from_iter(outcomes.iter().map(Result::is_err));
        assert_eq!(failed, [false, false, false, false, true, false]);
        let message = outcomes[4].as_ref().unwrap_err().to_string();
        for part in ["index 4 at", "the step at", "has run since: 2.", file!()] {
            assert!(message.contains(part), "{message}");
        }
        assert_eq!(table.snapshot().to_vec::<f32>()?, [4.0, 0.0, 0.0, 0.0]);
        let spoilt = (outcomes[1].as_ref().unwrap() + 1).item();
        assert_eq!(spoilt.unwrap_err().kind(), ErrorKind::BadIndex);
        device.synchronize()
    })
}

#[test]
fn a_late_fault_reaches_only_its_own_thread() -> Result<()> {
    in_own_process(|| {
        let device = Device::fake();
        let table = Param::new(Tensor::zeros([4, 1]).to(&device)?);
        add_one(&table, &mut Sgd::new(&table, 1.0), &index(4, &device)?)?;
        let other = || {
            add_one(&table, &mut Sgd::new(&table, 1.0), &index(0, &device)?)?;
            device.synchronize()?;
            table.snapshot().sum().item()
        };
        assert_eq!(
            thread::scope(|scope| scope.spawn(other).join().unwrap())?,
            1.0
        );
        assert_eq!(
            device.synchronize().unwrap_err().kind(),
            ErrorKind::BadIndex
        );
        device.synchronize()
    })
}

#[test]
fn a_flush_returns_its_own_fault_and_the_step_goes_on() -> Result<()> {
    #[train_step(call)]
    fn train(weight: &Param, opt: &mut Sgd) -> Result<Vec<bool>> {
        let mut failed = Vec::new();
        for slope in [-1.0, f32::NAN, -1.0] {
            opt.step((step.param(weight) * Tensor::scalar(slope)).backward())?;
            failed.push(step.flush().is_err());
        }
        Ok(failed)
    }
    in_own_process(|| {
        let weight = Param::new(Tensor::scalar(0.0).to(&Device::fake())?);
        assert_eq!(
            train(&weight, &mut Sgd::new(&weight, 1.0))?,
            [false, true, false]
        );
        assert_eq!(weight.snapshot().item()?, 2.0);
        Ok(())
    })
}

#[test]
fn skips_are_counted_though_they_are_known_late() -> Result<()> {
    #[train_step]
    fn train(weight: &Param, opt: &mut Sgd, slope: f32) -> Result<()> {
        opt.step((step.param(weight) * Tensor::scalar(slope)).backward())
    }
    in_own_process(|| {
        let weight = Param::new(Tensor::scalar(0.0).to(&Device::fake())?);
        let mut opt = Sgd::new(&weight, 1.0).skip_non_finite();
        for slope in [-1.0, f32::NAN, -1.0, -1.0, f32::INFINITY] {
            train(&weight, &mut opt, slope)?;
        }
        assert_eq!((opt.skipped()?, weight.snapshot().item()?), (2, 3.0));
        Ok(())
    })
}

#[test]
fn more_programs_than_reports_can_be_in_flight() -> Result<()> {
    in_own_process(|| {
        let (one, mut mean) = (Tensor::scalar(1.0).to(&Device::fake())?, Mean::new());
        let count = crate::backend::REPORTS + 9;
        (0..count).for_each(|_| mean += &one);
        assert_eq!(mean.sum()?, count as f64);
        Ok(())
    })
}

#[test]
fn a_product_before_the_first_parameter_has_its_precision() -> Result<()> {
    #[eval_step(call)]
    fn types(weight: &Param) -> Result<[DType; 2]> {
        let x = step.ones([2, 2]);
        Ok([x.matmul(&x).dtype(), x.matmul(weight).dtype()])
    }
    in_own_process(|| {
        let (device, on_cpu) = (Device::fake(), Param::new(Tensor::ones([2, 2])));
        device.set_precision(Precision::Bf16);
        assert_eq!(types(&on_cpu)?, [DType::F32; 2]);
        let weight = Param::new(Tensor::ones([2, 2]).to(&device)?);
        assert_eq!(types(&weight)?, [DType::Bf16; 2]);
        let message = types(&on_cpu).unwrap_err().to_string();
        assert!(
            message.contains("Begin the step with `step.param(..)`"),
            "{message}"
        );
        Ok(())
    })
}
