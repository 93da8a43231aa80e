use stepscope::prelude::*;

fn in_background(job: impl FnOnce() + Send + 'static) {
    std::thread::spawn(job);
}

#[eval_step]
pub fn score(x: &Tensor) {
    let loss = step.input(x).mean().detach();
    in_background(move || println!("{:?}", loss.item()));
}
