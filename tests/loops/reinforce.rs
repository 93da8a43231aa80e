//! A policy gradient, whose log-probabilities are kept over an episode.

use stepscope::prelude::*;

use crate::{common::*, fixture::*};

on_both_devices!(an_episode_follows_the_policy_gradient);

const STATES: usize = 3;
const ACTIONS: usize = 2;
const RATE: f64 = 0.1;

/// A state, the action taken there, and the discounted reward from then on.
type Move = (usize, usize, f64);

#[train_step]
fn play(policy: &Param, opt: &mut Sgd, episodes: usize) -> Result<Vec<Vec<Move>>> {
    let mut history = Vec::new();
    #[train_step]
    for _ in 0..episodes {
        let (mut log_probs, mut moves, mut state) = (Vec::new(), Vec::<Move>::new(), 0);
        for _ in 0..6 {
            let log_p = step.param(policy).select(0, state).log_softmax(-1);
            let action = log_p.exp().multinomial().to_vec::<i64>()?[0] as usize;
            log_probs.push(log_p.select(0, action));
            moves.push((state, action, if action == state % 2 { 1.0 } else { -0.5 }));
            state = (state + action + 1) % STATES;
        }
        for i in (1..moves.len()).rev() {
            moves[i - 1].2 += 0.9 * moves[i].2;
        }
        let terms = log_probs
            .iter()
            .zip(&moves)
            .map(|(log_p, it)| log_p * -it.2);
        opt.step(terms.sum::<Var>().backward())?;
        history.push(moves);
    }
    Ok(history)
}

fn an_episode_follows_the_policy_gradient(device: &Device) -> Result<()> {
    let policy = filled(Param::new(Tensor::zeros([STATES, ACTIONS])), 0, device)?;
    let mut logits = weights(&policy);
    let history = play(&policy, &mut Sgd::new(&policy, RATE), 5)?;
    for moves in &history {
        let odds = Vec::from_iter(logits.iter().map(|logit| logit.exp()));
        for (state, taken, reward) in moves {
            let row = &odds[state * ACTIONS..][..ACTIONS];
            for action in 0..ACTIONS {
                let chance = row[action] / row.iter().sum::<f64>();
                logits[state * ACTIONS + action] +=
                    RATE * reward * (f64::from(action == *taken) - chance);
            }
        }
    }
    assert_close(&weights(&policy), &logits, 1e-5);
    assert!(
        history.iter().any(|moves| *moves != history[0]),
        "every episode drew the same actions"
    );
    Ok(())
}
