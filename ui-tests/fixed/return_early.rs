use stepscope::prelude::*;

#[eval_step]
pub fn first_positive(data: &[Tensor]) -> Option<impl Sized> {
    for x in data {
        let y = step.input(x).sum();
        if y.item().ok()? > 0.0 {
            return Some(y.detach());
        }
    }
    None
}
