//! Sums of every kind, and updates that have nothing to do with tensors.
use std::collections::HashMap;
use std::num::Wrapping;
use std::ops::AddAssign;
use std::sync::Mutex;
use stepscope::prelude::*;

#[eval_step]
pub fn reads_itself(data: &[Tensor], mut smoothed: Vec<f32>, running: &mut Tensor) -> Vec<f32> {
    for x in data {
        let mean = step.input(x).mean();
        smoothed[0] += (&mean - smoothed[0]) * 0.1;
        *running += (&mean - &*running) * 0.1;
    }
    smoothed
}

#[eval_step]
pub fn through_borrows(data: &[Tensor], heads: &mut [f32], shared: &Mutex<f64>) {
    let mut by_name: HashMap<&str, f32> = HashMap::new();
    for x in data {
        let losses = [step.input(x).sum(), step.input(x).mean()];
        for (total, loss) in heads.iter_mut().zip(&losses) {
            *total += loss;
        }
        let entry = by_name.entry("first").or_insert_with(|| 1.0);
        *entry += &losses[0];
        if let Some(total) = by_name.get_mut("second") {
            *total -= &losses[1];
        }
        let mut guard = shared.lock().unwrap();
        *guard += &losses[0];
        losses.iter().for_each(|loss| *guard += loss);
    }
}

#[eval_step]
pub fn total_type_from_the_tail(data: &[Tensor]) -> HashMap<usize, Mean> {
    let mut by_class = HashMap::new();
    for (class, x) in data.iter().enumerate() {
        *by_class.entry(class).or_default() += step.input(x).sum();
    }
    by_class
}

#[derive(Default)]
pub struct Extremes(f32);

impl AddAssign<f32> for Extremes {
    fn add_assign(&mut self, value: f32) {
        self.0 = self.0.max(value);
    }
}

impl AddAssign<&Var<'_>> for Extremes {
    fn add_assign(&mut self, value: &Var) {
        *self += value.item().unwrap();
    }
}

impl Extremes {
    fn push(&mut self, value: Var) {
        *self += &value;
    }
}

#[eval_step]
pub fn own_types(data: &[Tensor], top: &mut Extremes) -> Result<HashMap<usize, Extremes>> {
    let (mut by_class, mut hash, mut text) = (HashMap::new(), Wrapping(0_u8), String::new());
    for (class, x) in data.iter().enumerate() {
        let loss = step.input(x).sum();
        let value = loss.item()?;
        *by_class.entry(class).or_default() += value;
        *top += &loss;
        top.push(loss);
        hash += Wrapping(class as u8);
        text += &format!("{hash}");
        text += if value > 0.0 { "+" } else { "-" };
    }
    Ok(by_class)
}

/// A baseline is read before it is updated, and counters are no detached sums.
#[train_step]
pub fn baseline(w: &Param, opt: &mut AdamW, data: &[Tensor], weight: f32) -> Result<f32> {
    let (mut baseline, mut count, mut total, mut warm_up) = (0.0_f32, 0.0_f32, 0.0_f32, 0.0);
    let increment = 0.01;
    for x in data {
        let reward = step.input(x).matmul(w).mean();
        count += weight;
        warm_up += half(increment);
        let loss = (&reward - baseline).sqr() / count * warm_up;
        opt.step(loss.backward())?;
        baseline += (&reward - baseline) * 0.1;
        total += &loss;
        println!("{} {}", total / count, (&loss / total).item()?);
    }
    Ok(total / count)
}

/// The sum of a nested eval step, or of an earlier loop, is a constant.
#[train_step]
pub fn finished_sums(w: &Param, opt: &mut AdamW, data: &[Tensor]) -> Result<()> {
    let mut mean = 0.0_f32;
    #[train_step]
    for x in data {
        mean += step.input(x).mean();
    }
    for x in data {
        let mut difficulty = 0.0_f32;
        #[eval_step]
        for y in data {
            difficulty += step.input(y).matmul(w).mean();
        }
        opt.step(((step.input(x) - mean).matmul(w).sum() * difficulty).backward())?;
    }
    Ok(())
}

fn half(x: f64) -> f64 {
    x / 2.0
}

#[train_step]
pub fn inner_sums(w: &Param, opt: &mut AdamW, data: &[Tensor]) -> Result<()> {
    #[train_step]
    for x in data {
        let (mut count, mut scale) = (0, 0.0);
        let mut loss = step.input(x).matmul(w).sum();
        for t in [1_usize, 2] {
            loss += step.param(w).sqr().sum();
            count += t;
            scale += half(2.0);
        }
        loss /= scale * count as f64;
        opt.step(loss.backward())?;
    }
    Ok(())
}

#[repr(C, packed)]
pub struct Packed(u8, f32);

static mut TOTAL: f32 = 0.0;

#[eval_step]
pub fn odd_places(x: &Tensor, packed: &mut Packed, pair: &mut (f64, Box<f32>)) {
    let loss = step.input(x).sum();
    packed.1 += f32::from(packed.0);
    match packed.0 {
        0 => pair.0 += &loss,
        _ => *pair.1 += &loss,
    }
    unsafe { TOTAL += loss }
}

pub struct Totals {
    all: f32,
    by_head: Vec<f64>,
    best: Option<f32>,
}

impl Totals {
    fn all(&mut self) -> &mut f32 {
        &mut self.all
    }

    #[eval_step]
    pub fn through_patterns(&mut self, x: &Tensor, spare: &mut f32) {
        let loss = step.input(x).sum();
        let all = self.all();
        *all += &loss;
        let Totals { all, by_head, best } = self;
        by_head.iter_mut().for_each(|total| *total += &loss);
        if let Some(ref mut best) = *best {
            *best += &loss;
        }
        let either = if by_head.is_empty() { all } else { spare };
        for term in [&loss, &loss].iter() {
            *either += term;
        }
    }
}
