use stepscope::prelude::*;

#[eval_step]
pub fn score(data: &[Tensor]) -> Result<Vec<f32>> {
    let each = |x| {
        #[eval_step]
        {
            step.input(x).sum().item()
        }
    };
    data.iter().map(each).collect()
}
