//! Macros, nested items, conditional code and other uses of the word "step".
use std::collections::VecDeque;
use stepscope::prelude::*;

macro_rules! skip_if {
    ($condition:expr) => {
        if $condition {
            continue;
        }
    };
}

macro_rules! timed {
    ($($body:tt)*) => {{
        let start = std::time::Instant::now();
        $($body)*;
        start.elapsed()
    }};
}

macro_rules! ignored {
    ($($body:tt)*) => {};
}

#[eval_step]
pub fn in_macros(data: &[Tensor]) -> Result<f32> {
    let (mut total, mut kept) = (0.0, Vec::new());
    for x in data {
        assert!(!step.is_training(), "{step}", step = 1);
        assert!(matches!(step.input(x).item(), Ok(value) if value > 0.0));
        skip_if!(step.input(x).item()? < 0.0);
        let pair = vec![step.input(x); 2];
        let _ = timed!(total += &pair[0]);
        ignored!(kept.push(pair[1].clone()));
        kept.push(format!("{:?}", pair[1].detach()));
    }
    Ok(total)
}

#[eval_step]
pub fn loop_in_a_macro(data: &[Tensor]) -> Result<f32> {
    let mut total = 0.0;
    let spent = timed!(for x in data {
        total += step.input(x).sum();
    });
    println!("{spent:?}");
    Ok(total)
}

macro_rules! scorer {
    ($name:ident, $op:ident, $scale:expr) => {
        #[eval_step]
        pub fn $name(data: &[Tensor]) -> f32 {
            let mut total = 0.0;
            for x in data {
                total += step.input(x).$op() * $scale;
            }
            total
        }
    };
}
scorer!(made_by_a_macro, sum, 1.0 + 1.0);

pub struct Context<'s> {
    pub step: &'s Step,
}

fn step(position: usize) -> usize {
    position + 1
}

#[eval_step]
pub fn the_word_step(data: &[Tensor]) -> usize {
    fn nested<'s>(step: &'s Step, x: &Tensor) -> Var<'s> {
        step.input(x)
    }
    let mut position = step(0);
    for x in data.iter().step_by(2) {
        position = step(position);
        let _ = nested(step, x);
    }
    position
}

#[eval_step]
pub fn captured(data: &[Tensor]) -> Vec<Tensor> {
    let mut outputs = Vec::new();
    for x in data {
        let context = Context { step };
        let bring = move |x: &Tensor| step.input(x);
        let parts: Vec<_> = data.iter().map(|x| context.step.input(x)).collect();
        outputs.extend(parts.iter().map(Var::detach));
        outputs.push(bring(x).detach());
    }
    outputs
}

#[eval_step]
pub fn conditional(data: &[Tensor]) -> f32 {
    let (mut total, mut recent) = (0.0, VecDeque::new());
    for x in data {
        let loss = step.input(x).sum();
        #[cfg(any())]
        recent.push_back(loss.clone());
        #[cfg(any())]
        {
            total += &loss;
            continue;
        }
        match recent.len() {
            #[cfg(any())]
            0 => total += &loss,
            _ => recent.push_back(keep(&loss)),
        }
        total += loss;
    }
    #[cfg(any())]
    {
        0.0
    }
    #[cfg(not(any()))]
    {
        total
    }
}

fn keep(y: &Var) -> Tensor {
    y.detach()
}

type Callback = Box<dyn Fn(&str) -> usize>;

#[eval_step]
pub fn coercions(data: &[Tensor], names: &mut Vec<String>) -> Vec<Callback> {
    let mut callbacks: Vec<Callback> = Vec::new();
    let mut shown: Option<Box<dyn std::fmt::Debug>> = None;
    let (mut first, mut second) = (Tensor::scalar(0.0), 0.0);
    for x in data {
        println!("{shown:?} {first:?} {second}");
        let y = step.input(x);
        let kept = keep(&y);
        shown = Some(Box::new(keep(&y)));
        (first, second) = (keep(&y), y.item().unwrap());
        names.push(format!("{kept:?}").trim().into());
        callbacks.push(Box::new(move |text| text.len() + size_of_val(&kept)));
    }
    callbacks
}

#[eval_step]
pub fn shadowing(data: &[Tensor]) -> usize {
    let history: Vec<f32> = Vec::new();
    let mut borrowed;
    for x in data {
        let mut history = vec![step.input(x)];
        history.push(history[0].relu());
        borrowed = &history[1];
        let _ = borrowed.detach();
    }
    history.len()
}
