use stepscope::prelude::*;

#[eval_step]
pub fn outputs(data: &[Tensor]) -> usize {
    let each = |x| {
        #[eval_step]
        {
            step.input(x).relu().detach()
        }
    };
    let outputs: Vec<_> = data.iter().map(each).collect();
    outputs[1..].len()
}
