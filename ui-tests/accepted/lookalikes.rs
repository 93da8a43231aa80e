//! Code that looks like an escape, and keeps no graph.
use std::cell::RefCell;
use std::marker::PhantomPinned;
use std::rc::Rc;
use std::time::Duration;
use stepscope::prelude::*;

pub struct Row<T>(pub T, pub f32);

fn number(y: &Var) -> f32 {
    y.item().unwrap()
}

fn row<T>(tag: T, y: &Var) -> Row<T> {
    Row(tag, number(y))
}

async fn report(_: Rc<str>, _: f32) {}

/// Each of these types lacks some auto trait that a `Var` lacks too.
#[eval_step]
pub fn unusual_rows<T: Clone>(data: &[Tensor], tag: T, rows: &mut Vec<Row<T>>) {
    let (mut shared, mut pinned, mut futures) = (Vec::new(), Vec::new(), Vec::new());
    for x in data {
        let y = step.input(x);
        rows.push(row(tag.clone(), &y));
        shared.push(row(Rc::new(0), &y));
        pinned.push(row(PhantomPinned, &y));
        futures.push(report("loss".into(), number(&y)));
    }
}

#[eval_step]
pub fn closures_that_own<T: Clone>(data: &[Tensor], tag: T) -> usize {
    let mut later = Vec::new();
    for x in data {
        let row = row(tag.clone(), &step.input(x));
        let take = || row;
        later.push(take);
    }
    later.len()
}

pub trait Logger {
    fn log(&mut self, y: &Var);
}

#[eval_step]
pub fn loggers<L: Logger + Default>(data: &[Tensor], make: fn() -> Box<dyn Logger>) {
    let (mut generic, mut boxed) = (L::default(), make());
    let mut log = |y: &Var| generic.log(y);
    for x in data {
        log(&step.input(x));
        boxed.log(&step.input(x));
    }
}

pub struct Net;

impl Net {
    fn layers<'s>(&self, x: &Var<'s>) -> Vec<Var<'s>> {
        vec![x.relu()]
    }

    fn last<'a, 's>(&self, layers: &'a mut [Var<'s>]) -> &'a mut Var<'s> {
        layers.last_mut().unwrap()
    }
}

/// These places start from an outer name, or from none, and are inside the step.
#[train_step]
pub fn inner_places(net: &Net, data: &[Tensor]) {
    for x in data {
        let mut layers = net.layers(&step.input(x));
        *net.last(&mut layers) = step.input(x);
        let last = net.last(&mut layers);
        *last += step.input(x);
        net.layers(last).iter_mut().for_each(|y| *y = y.tanh());
        let (list, slot) = (&mut Vec::new(), &mut None);
        list.push(step.input(x));
        *slot = list.pop();
        *RefCell::new(None).borrow_mut() = slot.take();
    }
}

fn scaled<'s>(outer: &Var<'s>, by: &Var) -> Var<'s> {
    outer * by.detach()
}

#[train_step(as outer)]
pub fn values_of_the_outer_step(data: &[Tensor]) {
    for x in data {
        let (mut loss, mut terms) = (outer.input(x), Vec::new());
        #[eval_step(as inner)]
        for y in data {
            let weight = inner.input(y);
            loss = scaled(&loss, &weight);
            terms.push(number(&weight) * &loss);
        }
    }
}

pub struct Context<'s>(pub Var<'s>);

#[eval_step]
pub fn values_of_the_caller<'s>(context: &mut Context<'s>, x: &Tensor) -> Var<'s> {
    context.0 = scaled(&context.0, &step.input(x));
    context.0.clone()
}

impl<'s> Context<'s> {
    #[eval_step]
    pub fn weighted(&self, x: &Tensor) -> Var<'s> {
        scaled(&self.0, &step.input(x))
    }
}

#[eval_step]
pub fn plain_updates(data: &[Tensor], mut centre: Tensor) -> (f32, Duration, Tensor) {
    let (mut smoothed, mut spent) = (0.0, Duration::ZERO);
    for x in data {
        let y = step.input(x);
        smoothed = 0.9 * smoothed + 0.1 * number(&y);
        spent = spent / 2 + Duration::from_secs_f32(number(&y));
        centre = centre * 0.9 + number(&y);
    }
    (smoothed, spent, centre)
}
