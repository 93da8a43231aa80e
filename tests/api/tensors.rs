//! Tensors, parameters and errors: the values that live outside steps.

use std::fmt::Debug;

use stepscope::{Element, bf16, prelude::*};

use crate::common::*;

on_both_devices!(
    every_type_survives_a_round_trip,
    a_parameter_is_set_and_shared,
    a_pending_tensor_can_be_read_from_another_thread
);

#[test]
fn what_outlives_steps_can_cross_threads() {
    fn shareable<T: Send + Sync + 'static>() {}
    fn error<T: std::error::Error + Send + Sync + 'static>() {}
    fn plain<T: Copy + Eq + Debug>() {}
    shareable::<(
        Tensor,
        Param,
        Buffer,
        State,
        Device,
        Mean,
        GradSum,
        Sgd,
        AdamW,
    )>();
    shareable::<(nn::Linear, nn::Lstm, nn::Gru, nn::BatchNorm)>();
    error::<Error>();
    plain::<ErrorKind>();
}

#[test]
fn shapes_are_arrays_slices_or_vecs() {
    let _alone = alone();
    let (sizes, other) = (vec![2, 3], Tensor::ones([2, 3]));
    let all = [
        Tensor::zeros([2, 3]),
        Tensor::zeros(&[2, 3]),
        Tensor::zeros(&sizes),
        Tensor::zeros(&sizes[..]),
        Tensor::zeros(other.shape()),
        Tensor::from_vec(vec![0_f32; 6], vec![2, 3]),
        Tensor::zeros([6]).reshape([2, -1]),
        Tensor::zeros([6]).reshape(&sizes),
        Tensor::zeros([6]).reshape(other.shape()),
        Tensor::zeros([6]).reshape([other.shape()[0], 3]),
    ];
    for tensor in all {
        assert_eq!(tensor.shape(), [2, 3]);
        assert_eq!(tensor.shape(), &[2, 3]);
        assert_eq!(tensor.shape(), sizes);
        assert_eq!(
            (tensor.device(), tensor.dtype()),
            (Device::cpu(), DType::F32)
        );
        assert_eq!(values(&tensor), [0.0; 6]);
    }
    assert!(Tensor::zeros([]).shape().is_empty() && Tensor::scalar(1.0).shape().is_empty());
    assert!(panic_message(|| Tensor::from_vec(vec![1_f32; 5], [2, 3])).contains("5 elements"));
    assert!(panic_message(|| other.item()).contains("[2, 3]"));
}

fn every_type_survives_a_round_trip(device: &Device) -> Result<()> {
    fn check<T: Element + PartialEq + Debug>(data: Vec<T>, device: &Device) -> Result<()> {
        let there = Tensor::from_vec(data.clone(), [2]).to(device)?;
        assert_eq!((there.device(), there.dtype()), (device.clone(), T::DTYPE));
        assert_eq!(there.to(&Device::cpu())?.to_vec::<T>()?, data);
        assert_eq!(there.narrow(0, 0, 1).item()?, 1.0_f32);
        Ok(())
    }
    check(vec![1.0, f32::MAX], device)?;
    check(vec![bf16::ONE, bf16::MIN], device)?;
    check(vec![1.0, f64::MIN_POSITIVE], device)?;
    check(vec![1, i32::MIN], device)?;
    check(vec![1, i64::MAX], device)?;
    check(vec![1, u8::MAX], device)?;
    check(vec![true, false], device)
}

fn a_parameter_is_set_and_shared(device: &Device) -> Result<()> {
    let start = Tensor::ones([2]);
    let w = Param::new(start.clone());
    w.to(device)?;
    let (tied, before) = (w.share(), w.snapshot());
    w.set(Tensor::from_vec(vec![2.0, 3.0], [2]));
    assert_eq!(
        (values(&tied.snapshot()), tied.dtype(), tied.device()),
        (vec![2.0, 3.0], DType::F32, device.clone())
    );
    tied.set(&(w.snapshot() * 2));
    assert_eq!(
        [values(&w.snapshot()), values(&before), values(&start)],
        [[4.0, 6.0], [1.0; 2], [1.0; 2]]
    );
    assert!(panic_message(|| w.set(Tensor::ones([3]))).contains("[3]"));
    Ok(())
}

#[train_step]
fn a_pending_tensor_can_be_read_from_another_thread(device: &Device) -> Result<()> {
    let w = Param::new(Tensor::scalar(3.0).to(device)?);
    let loss = step.param(&w).sqr();
    let pending = loss.detach();
    Sgd::new(&w, 0.5).step(loss.backward())?;
    let read = || Ok::<_, Error>((pending.item()?, w.snapshot().item()?));
    assert_eq!(
        std::thread::scope(|scope| scope.spawn(read).join().unwrap())?,
        (9.0, 0.0)
    );
    Ok(())
}
