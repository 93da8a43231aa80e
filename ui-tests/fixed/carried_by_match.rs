use stepscope::prelude::*;

#[eval_step]
pub fn best(data: &[Tensor]) -> bool {
    let mut best = None;
    for x in data {
        let y = step.input(x).relu();
        best = match y.sum().item() {
            Ok(score) if score > 0.0 => Some(y.detach()),
            _ => best,
        };
    }
    best.is_some()
}
