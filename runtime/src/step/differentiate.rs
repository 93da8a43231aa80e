//! Recording gradients, with the engine unlocked for those of custom ops.

use super::{Argument, Step, ToArgument, Var};
use crate::autodiff::{Expr, Walk};

impl Step {
    /// Records the walk that `start` makes of the arguments, and gives what `finish` takes from it.
    #[track_caller]
    pub(super) fn differentiate<'s>(
        &'s self,
        name: &str,
        arguments: &[Argument],
        start: &mut dyn FnMut(&[Expr]) -> Walk,
        finish: &mut dyn for<'r> FnMut(&Walk, &[Expr<'r>]) -> Vec<Expr<'r>>,
    ) -> Vec<Var<'s>> {
        let (mut walk, mut answer) = (None, None::<Vec<Option<Var>>>);
        loop {
            let answered = answer.iter().flatten().flatten().map(Var::argument);
            let all = Vec::from_iter(arguments.iter().copied().chain(answered));
            let mut asked = None;
            let results = self.record(name, &all, &mut |recording, x| {
                let (own, mut answered) = (&x[..arguments.len()], x[arguments.len()..].iter());
                let next =
                    |given: &Option<Var>| given.as_ref().and_then(|_| answered.next().copied());
                let answer = answer
                    .as_ref()
                    .map(|answer| Vec::from_iter(answer.iter().map(next)));
                let walk = walk.get_or_insert_with(|| start(own));
                match walk.advance(recording.recorder, answer.as_deref()) {
                    Some(question) => {
                        asked = Some(question.op);
                        question.operands.into()
                    }
                    None => finish(walk, own).into(),
                }
            });
            match asked {
                Some(op) => answer = Some(self.custom_gradients(op, &results)),
                None => return results.into_vec(),
            }
        }
    }
}
