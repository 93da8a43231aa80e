use stepscope::prelude::*;

#[eval_step]
pub fn score(data: &[Tensor]) -> usize {
    let (sender, receiver) = std::sync::mpsc::channel();
    for x in data {
        sender.send(step.input(x).mean().detach()).unwrap();
    }
    receiver.try_iter().count()
}
