use stepscope::prelude::*;

fn remember<T>(log: &mut Vec<T>, value: T) {
    log.push(value);
}

#[eval_step]
pub fn score(data: &[Tensor]) -> usize {
    let mut log = Vec::new();
    for x in data {
        let loss = step.input(x).mean();
        remember(&mut log, loss.detach());
    }
    log.len()
}
