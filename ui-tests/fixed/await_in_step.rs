use stepscope::prelude::*;

async fn report(_: f32) {}

#[eval_step]
pub async fn score(data: &[Tensor]) -> Result<()> {
    for x in data {
        let loss = #[eval_step]
        {
            step.input(x).sum().item()?
        };
        report(loss).await;
    }
    Ok(())
}
