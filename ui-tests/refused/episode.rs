//! Log-probabilities over an episode, which is the real step.
use stepscope::prelude::*;

#[train_step]
pub fn reinforce(w: &Param, opt: &mut AdamW, episodes: &[Vec<Tensor>]) -> Result<()> {
    for episode in episodes {
        let mut log_probs = Vec::new();
        for state in episode {
            log_probs.push(step.input(state).matmul(w).ln().sum());
        }
        let total = log_probs.into_iter().reduce(|a, b| a + b).unwrap();
        opt.step(total.backward())?;
    }
    Ok(())
}

fn main() {}
