//! Every way into and out of a step.
use std::ops::ControlFlow;
use stepscope::prelude::*;

#[train_step]
pub fn while_let(w: &Param, opt: &mut AdamW, mut queue: Vec<Tensor>) -> Result<()> {
    while let Some(x) = queue.pop() {
        let loss = step.input(x).matmul(w).mean();
        let Ok(value) = loss.item() else { break };
        if value.is_nan() {
            continue;
        }
        opt.step(loss.backward())?;
    }
    Ok(())
}

#[eval_step]
pub fn loop_with_a_value(x: &Tensor) -> Result<Box<dyn std::fmt::Debug>> {
    let found: Option<Box<dyn std::fmt::Debug>> = loop {
        let value = step.input(x).sum().item()?;
        if value > 0.0 {
            break Some(Box::new(value));
        }
    };
    Ok(Box::new(found))
}

#[eval_step]
pub fn labelled_value(data: &[Tensor]) -> Result<Tensor> {
    let first = 'search: {
        for x in data {
            let y = step.input(x).relu();
            match y.sum().item()? {
                value if value > 0.0 => break 'search y.detach(),
                value if value < 0.0 => return Ok(y.detach()),
                _ => continue,
            }
        }
        Tensor::scalar(0.0)
    };
    Ok(first)
}

#[eval_step]
pub fn never_ends(x: &Tensor) -> ! {
    loop {
        println!("{:?}", step.input(x).sum().item());
    }
}

#[eval_step]
pub fn endless_with_a_type(x: &Tensor) -> Result<f32> {
    let mut last;
    loop {
        last = step.input(x).sum().item()?;
        if last > 0.0 {
            return Ok(last);
        }
    }
}

#[eval_step(call)]
pub fn whole_call_that_diverges(x: &Tensor) -> Result<f32> {
    let mut y = step.input(x);
    loop {
        y = y.tanh();
        if y.sum().item()? < 0.1 {
            return y.sum().item();
        }
    }
}

#[eval_step]
pub fn optional(x: Option<&Tensor>) -> Option<f32> {
    step.input(x?).sum().item().ok()
}

#[eval_step]
pub fn flow(x: &Tensor) -> ControlFlow<(), Tensor> {
    ControlFlow::Continue(step.input(x).detach())
}

#[train_step]
pub fn no_result(data: &[Tensor], skip: bool) {
    for x in data {
        if skip {
            return;
        }
        let _ = step.input(x);
    }
}

#[train_step]
pub fn blocks(w: &Param, opt: &mut AdamW, x: &Tensor) -> Result<f32> {
    let before;
    #[eval_step]
    {
        before = step.input(x).matmul(w).sum().item()?;
    }
    #[train_step]
    {
        opt.step(step.input(x).matmul(w).sum().backward())?
    }
    let after = #[eval_step]
    'after: {
        if before < 0.0 {
            break 'after Tensor::scalar(0.0);
        }
        step.input(x).matmul(w).sum().detach()
    };
    #[eval_step]
    {
        (step.input(after) - before).item()
    }
}

#[train_step(as outer)]
pub fn nested_names(w: &Param, opt: &mut AdamW, data: &[Tensor]) -> Result<usize> {
    let mut seen = 0;
    'batches: for (step, x) in data.iter().enumerate() {
        let loss = outer.input(x).matmul(w).sum();
        let mut kept = Vec::new();
        #[eval_step(as inner)]
        for y in data {
            kept.push(loss.clone());
            if inner.input(y).sum().item()? > 0.0 && outer.is_training() {
                continue 'batches;
            }
        }
        opt.step(kept[0].backward())?;
        seen += step;
    }
    Ok(seen)
}

#[eval_step]
pub fn in_closures(data: &[Tensor]) -> Result<Vec<f32>> {
    let scale = 2.0;
    let each = |x: &Tensor| {
        #[eval_step]
        {
            (step.input(x) * scale).sum().item()
        }
    };
    let fallible = || -> Result<f32> {
        let mut total = 0.0;
        #[eval_step]
        for x in data {
            if each(x)? > 0.0 {
                return Ok(total);
            }
            total += step.input(x).sum();
        }
        Ok(total)
    };
    fallible()?;
    data.iter().map(each).collect()
}

#[eval_step]
pub fn on_threads(data: Vec<Tensor>) -> Vec<Tensor> {
    let worker = std::thread::spawn(|| {
        let mut outputs = Vec::new();
        for x in data {
            let y = step.input(x).relu();
            outputs.push(keep(&y));
        }
        outputs
    });
    worker.join().unwrap()
}

fn keep(y: &Var) -> Tensor {
    y.detach()
}

#[eval_step]
pub fn exits_the_process(x: &Tensor) -> ! {
    std::process::exit(i32::from(step.input(x).item().is_err()))
}

#[rustfmt::skip]
#[eval_step]
pub fn block_on_one_line(x: &Tensor) -> Result<f32> {
    let value = #[eval_step] { step.input(x).item()? };
    let again = || #[eval_step] { step.input(x).item() };
    Ok(value + again()?)
}
