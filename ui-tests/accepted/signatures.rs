//! Generic trainers, trait methods, opaque and borrowed return types, and async functions.
use std::fmt::Display;
use std::future::Future;
use stepscope::{Error, prelude::*};

pub trait Task {
    type Batch;
    type Failure: From<Error>;

    fn loss<'s>(&self, step: &'s Step, batch: &Self::Batch) -> Var<'s>;

    #[eval_step]
    fn score(&self, batches: &[Self::Batch]) -> std::result::Result<f32, Self::Failure> {
        let mut total = Mean::default();
        for batch in batches {
            total += self.loss(step, batch);
        }
        Ok(total.value()?)
    }
}

pub struct Trainer<T, const N: usize> {
    task: T,
    opt: AdamW,
    recent: [f32; N],
    step: usize,
}

impl<T: Task, const N: usize> Trainer<T, N> {
    #[train_step(if self.step > 0)]
    pub fn fit(&mut self, mut log: impl FnMut(f32), batch: &T::Batch) -> Result<&mut [f32]> {
        let loss = self.task.loss(step, batch);
        self.opt.step(loss.backward())?;
        log(loss.item()?);
        self.recent[self.step % N] += &loss;
        self.step += 1;
        Ok(&mut self.recent)
    }

    #[eval_step]
    pub fn finished(mut self, batch: &T::Batch) -> Self {
        self.recent[0] -= self.task.loss(step, batch);
        self
    }
}

#[eval_step]
pub fn any_return_type<R: From<f32>>(x: &Tensor) -> R {
    converted(&step.input(x))
}

fn converted<R: From<f32>>(x: &Var) -> R {
    x.item().unwrap().into()
}

#[derive(Debug)]
pub struct Score(pub f32);

impl From<f32> for Score {
    fn from(value: f32) -> Score {
        Score(value)
    }
}

#[eval_step]
pub fn element_type_from_the_tail(data: &[Tensor]) -> Vec<Score> {
    let mut scores = Vec::new();
    for x in data {
        scores.push(converted(&step.input(x)));
    }
    scores
}

#[eval_step]
pub fn opaque(data: &[Tensor]) -> Result<impl Iterator<Item = Score>> {
    let mut scores = Vec::new();
    for x in data {
        scores.push(converted(&step.input(x)));
    }
    Ok(scores.into_iter())
}

#[eval_step]
pub fn opaque_closure(x: &Tensor) -> impl Fn(&str) -> &str {
    let cut = step.input(x).sum().item().unwrap() as usize;
    move |text| &text[..cut.min(text.len())]
}

#[eval_step]
pub fn opaque_inside(x: &Tensor) -> Option<(impl Display, impl Display)> {
    Some((step.input(x).item().ok()?, 1))
}

#[eval_step]
pub fn boxed_error(x: &Tensor) -> std::result::Result<f32, Box<dyn std::error::Error>> {
    if step.input(x).sum().item()? < 0.0 {
        return Err("negative".into());
    }
    Ok("1".parse()?)
}

#[eval_step]
pub fn foreign_error(x: &Tensor) -> std::io::Result<()> {
    std::fs::write("out", format!("{:?}", step.input(x).detach()))
}

/// Its step is nested in the caller's, whose values it may keep.
#[eval_step]
pub fn keeps_the_callers<'s>(kept: &mut Vec<Var<'s>>, loss: &Var<'s>, x: &Tensor) -> Var<'s> {
    let weight = keep(&step.input(x));
    kept.push(loss * &weight);
    loss * weight
}

fn keep(y: &Var) -> Tensor {
    y.detach()
}

#[train_step]
pub async fn between_awaits(w: &Param, opt: &mut AdamW, data: &[Tensor]) -> Result<Vec<Tensor>> {
    let (mut total, mut kept) = (0.0_f32, Vec::new());
    for x in data {
        let x = async { x.clone() }.await;
        #[train_step]
        {
            let loss = step.input(x).matmul(w).sum();
            opt.step(loss.backward())?;
            kept.push(keep(&loss));
            total += loss;
        }
    }
    println!("{total}");
    Ok(kept)
}

pub fn stays_send<'a>(w: &'a Param, opt: &'a mut AdamW) -> impl Future + Send + 'a {
    between_awaits(w, opt, &[])
}

/// Like the catch-all errors of applications, it is made from any error and is none itself.
pub struct Report;

impl<E: std::error::Error> From<E> for Report {
    fn from(_: E) -> Report {
        Report
    }
}

macro_rules! bail {
    () => {
        return Err(Report)
    };
}

#[eval_step]
pub fn catch_all(x: &Tensor) -> Result<f32, Report> {
    let value = step.input(x).item()?;
    if value.is_nan() { bail!() } else { Ok(value) }
}
