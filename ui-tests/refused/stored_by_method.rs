//! A container of the user's own.
use stepscope::prelude::*;

pub struct Log<T>(Vec<T>);

impl<T> Log<T> {
    fn record(&mut self, value: T) {
        self.0.push(value);
    }
}

#[eval_step]
pub fn score(data: &[Tensor]) -> usize {
    let mut log = Log(Vec::new());
    for x in data {
        log.record(step.input(x).mean());
    }
    log.0.len()
}

fn main() {}
