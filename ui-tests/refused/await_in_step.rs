//! The graph would live while other tasks run.
use stepscope::prelude::*;

async fn report(_: f32) {}

#[eval_step]
pub async fn score(data: &[Tensor]) -> Result<()> {
    for x in data {
        let loss = step.input(x).sum().item()?;
        report(loss).await;
    }
    Ok(())
}

fn main() {}
