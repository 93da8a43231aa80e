//! What ops accept, and how they refuse the rest.

use std::{panic, sync::Mutex};

use stepscope::prelude::*;

use crate::common::*;

on_both_devices!(
    any_operand_is_owned_or_borrowed,
    numbers_stand_on_either_side,
    one_function_serves_vars_and_tensors,
    bare_literals_train_f32_and_f64_weights,
    values_can_be_summed,
    a_mistake_panics_at_the_users_line,
    bad_data_is_an_error_that_owns_no_tensor,
);

#[train_step(call)]
fn any_operand_is_owned_or_borrowed(device: &Device) -> Result<()> {
    let tensor = Tensor::full([1, 1], 2).to(device)?;
    let (param, buffer) = (Param::new(&tensor), Buffer::new(&tensor));
    let (x, borrowed) = (step.input(&tensor), &&tensor);
    let mut assigned = x.clone();
    assigned += &param;
    assigned *= &tensor;
    assigned -= 6;
    assigned /= 0.5_f64;
    let fours = [
        assigned,
        &x + &x,
        x.clone() + x.clone(),
        &x * x.clone(),
        &x * &tensor,
        &x * tensor.clone(),
        &x * borrowed,
        &x * &param,
        &x * param.share(),
        &x * &buffer,
        &tensor * &x,
        tensor.clone() + x.clone(),
        &param * &x,
        &buffer + x.clone(),
        -&x * -x.clone(),
        x.matmul(&x),
        x.matmul(x.clone()),
        x.matmul(&tensor),
        x.matmul(&param),
        x.pow(&param),
        x.mse(0),
        x.mse(step.zeros([1, 1])),
        x.mse(&Param::new(Tensor::zeros([1, 1]).to(&step.device())?)),
        step.input(borrowed).sqr(),
        step.watch(tensor.clone()).sqr(),
    ];
    for (position, four) in fours.iter().enumerate() {
        assert_eq!(
            (four.item()?, four.dtype()),
            (4.0, DType::F32),
            "{position}"
        );
    }
    Ok(())
}

#[eval_step(call)]
fn numbers_stand_on_either_side(device: &Device) -> Result<()> {
    let tensor = Tensor::scalar(2.0).to(device)?;
    let (x, items) = (step.input(&tensor), [(); 2]);
    let untyped = 2.0;
    let fours = [
        (&x * 2.0).abs(),
        (&x * 2.0_f32).abs(),
        (&x * 2.0_f64).abs(),
        (&x * 2).abs(),
        (&x * items.len()).abs(),
        (&x * &2.0).abs(),
        (2.0 * &x).abs(),
        (untyped * &x).abs(),
        (6.0_f32 - x.clone()).abs(),
        (8 / &x).abs(),
        (1.0 + 1.0 + &x).abs(),
        step.input((8.0 / &tensor).abs()),
        step.input((6 - tensor.clone()).abs()),
        step.input((&tensor / 0.5_f64).abs()),
    ];
    for (position, four) in fours.iter().enumerate() {
        assert_eq!(
            (four.item()?, four.dtype()),
            (4.0, DType::F32),
            "{position}"
        );
    }
    Ok(())
}

fn spread<T: Ops>(x: &T, column: &T) -> T {
    x.narrow(-1, 1, 2)
        .maximum(column)
        .relu()
        .exp()
        .ln()
        .sqr()
        .sum_dim(-1, false)
}

#[eval_step]
fn one_function_serves_vars_and_tensors(device: &Device) -> Result<()> {
    let x = Tensor::from_vec(vec![9_f32, -1.0, 2.0, 9.0, 3.0, 4.0], [2, 3]).to(device)?;
    let column = Tensor::from_vec(vec![1_f32, 0.0], [2, 1]);
    assert_close(&values(&spread(&x, &column)), &[5.0, 25.0], 1e-5);
    assert_close(
        &spread(&step.input(x), &step.input(column)).to_vec()?,
        &[5.0, 25.0],
        1e-5,
    );
    Ok(())
}

#[train_step]
fn bare_literals_train_f32_and_f64_weights(device: &Device) -> Result<()> {
    // Rust reads these as f64 and i32.
    let x = Tensor::from_vec(vec![1.0, 2.0], [1, 2]);
    let (class, target) = (
        Tensor::from_vec(vec![1], [1]),
        Tensor::from_vec(vec![0.0, 1.0], [1, 2]),
    );
    let wide = Param::new(Tensor::from_vec(vec![0.0; 4], [2, 2]));
    let (narrow, layer) = (Param::new(Tensor::zeros([2, 2])), nn::Linear::new(2, 2));
    layer.load_state(State::from_iter([
        ("weight", Tensor::zeros([2, 2])),
        ("bias", Tensor::zeros([2])),
    ]))?;
    let model = (&wide, &narrow, &layer);
    model.to(device)?;
    let loss = step
        .input(x.to_dtype(DType::F32))
        .matmul(&wide)
        .cross_entropy(&class)
        + step.input(&x).matmul(&narrow).mse(&target)
        + layer.forward(&step.input(&x)).cross_entropy(&class);
    Sgd::new(&model, 1).clip_norm(100).step(loss.backward())?;
    assert_close(&weights(&wide), &[-0.5, 0.5, -1.0, 1.0], 1e-6);
    assert_close(&weights(&narrow), &[0.0, 1.0, 0.0, 2.0], 1e-6);
    assert_close(&weights(&layer), &[-0.5, 0.5, -0.5, -1.0, 0.5, 1.0], 1e-6);
    assert_eq!((wide.dtype(), narrow.dtype()), (DType::F64, DType::F32));
    Ok(())
}

#[eval_step]
fn values_can_be_summed(device: &Device) -> Result<()> {
    let tensor = Tensor::scalar(3.0).to(device)?;
    let x = step.watch(&tensor);
    let terms = vec![x.sqr(), x.clone()];
    assert_eq!(terms.iter().sum::<Var>().grad(&x).item()?, 7.0);
    assert_eq!(terms.iter().map(Var::detach).sum::<Tensor>().item()?, 12.0);
    assert_eq!(Var::stack(&terms, 0).sum().item()?, 12.0);
    assert_eq!(Var::stack(&[&x, &x], 0).sum().item()?, 6.0);
    assert_eq!(
        terms.into_iter().reduce(|a, b| a + b).unwrap().item()?,
        12.0
    );
    assert_eq!([&tensor; 0].into_iter().sum::<Tensor>().item()?, 0.0);
    Ok(())
}

/// The message of the panic that `body` raises, after checking that it is at `line` of this file.
#[track_caller]
fn panic_at<T>(line: u32, body: impl FnOnce() -> T) -> String {
    static PLACE: Mutex<Option<(String, u32)>> = Mutex::new(None);
    let usual = panic::take_hook();
    panic::set_hook(Box::new(|info| {
        *PLACE.lock().unwrap() = info.location().map(|at| (at.file().to_owned(), at.line()));
    }));
    let outcome = panic::catch_unwind(panic::AssertUnwindSafe(|| drop(body())));
    panic::set_hook(usual);
    assert_eq!(
        PLACE.lock().unwrap().take(),
        Some((file!().to_owned(), line))
    );
    *outcome.unwrap_err().downcast().unwrap()
}

#[train_step(call)]
fn a_mistake_panics_at_the_users_line(device: &Device) -> Result<()> {
    let tensor = Tensor::ones([2, 3]).to(device)?;
    let (x, w) = (
        step.input(&tensor),
        Param::new(Tensor::ones([4, 5]).to(device)?),
    );
    let layer = nn::Linear::from_params(w.share(), None);
    let messages = [
        ("matmul", panic_at(line!(), || x.matmul(&w))),
        ("add", panic_at(line!(), || &x + &w)),
        ("mul", panic_at(line!(), || &tensor * w.snapshot())),
        ("mse", panic_at(line!(), || x.mse(&w))),
        ("linear", panic_at(line!(), || layer.forward(&x))),
        ("assign", panic_at(line!(), || step.assign(&w, &x))),
        ("set", panic_at(line!(), || w.set(&tensor))),
        (
            "with_params",
            panic_at(line!(), || step.with_params([(&w, &x)], || ())),
        ),
        (
            "lerp_from",
            panic_at(line!(), || w.lerp_from(&Param::new(&tensor), 0.5)),
        ),
    ];
    for (op, message) in messages {
        assert!(
            [op, "[2, 3]", "[4, 5]"]
                .iter()
                .all(|part| message.contains(part)),
            "{message}"
        );
    }
    assert!(panic_at(line!(), || x.narrow(1, 2, 2)).contains("[2, 3]"));
    assert!(panic_at(line!(), || x.backward()).contains("[2, 3]"));
    assert!(panic_at(line!(), || x.item()).contains("[2, 3]"));
    #[eval_step]
    {
        let inner = step.input(&tensor);
        assert!(panic_at(line!(), || &inner + &x).contains("two different steps"));
    }
    assert_eq!(x.sum().item()?, 6.0);
    Ok(())
}

#[train_step]
fn classify(w: &Param, opt: &mut AdamW, class: &Tensor) -> Result<()> {
    opt.step(step.ones([1, 64]).matmul(w).cross_entropy(class).backward())
}

fn bad_data_is_an_error_that_owns_no_tensor(device: &Device) -> Result<()> {
    let before = device.memory().allocated;
    let errors = [-1_i64, 3].map(|class| {
        let w = Param::new(Tensor::zeros([64, 3]).to(device).unwrap());
        let error = classify(
            &w,
            &mut AdamW::new(&w, 1.0),
            &Tensor::from_vec(vec![class], [1]),
        )
        .unwrap_err();
        assert_eq!(weights(&w), [0.0; 192]);
        error
    });
    assert_eq!(device.memory().allocated, before);
    assert_eq!(errors.map(|error| error.kind()), [ErrorKind::BadIndex; 2]);
    Ok(())
}
