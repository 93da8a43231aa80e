//! Choosing the queued work that must run now, and its order.

use super::{Graph, Phase, ValueId, ValueRef, Work};
use crate::kernel::Effect;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Goal<'a> {
    /// Only what these values need.
    Values(&'a [ValueId]),
    /// All that anything still refers to.
    Everything,
    /// The same, of the work that was queued after the last change of state.
    SinceLastChange,
}

#[derive(PartialEq)]
enum Choice {
    Run,
    Wait,
    Forget,
}

impl Graph {
    /// Takes the work that `goal` needs from the queue, and forgets work that nothing needs. The
    /// work keeps its claims.
    pub fn select(&mut self, goal: Goal) -> Vec<Work> {
        let mut needed = Vec::new();
        let mut need = |graph: &mut Graph, id: ValueId| {
            let value = &mut graph.values[id];
            if value.awaited && std::mem::replace(&mut value.mark, 1) == 0 {
                needed.push(id);
            }
        };
        match goal {
            Goal::Values(ids) => ids.iter().for_each(|id| need(self, *id)),
            Goal::Everything | Goal::SinceLastChange => self.backlog = 0,
        }
        let mut takes_all = !matches!(goal, Goal::Values(_));
        // Work is large, so it is chosen where it lies.
        let mut queue = std::mem::take(&mut self.pending);
        let may_wait =
            goal != Goal::Everything || queue.iter().any(|work| work.phase == Phase::Redo);
        let takes_changes = goal == Goal::Everything;
        let mut choices = Vec::with_capacity(queue.len());
        for work in queue.iter().rev() {
            takes_all &= takes_changes || takes_all && work.effect() != Effect::Changes;
            let mut outputs = work.outputs.iter().map(|output| &self.values[output.value]);
            if !outputs.clone().any(|value| value.is_claimed()) {
                self.retire(work);
                choices.push(Choice::Forget);
            } else if takes_all
                && (work.phase != Phase::Redo || outputs.clone().any(|value| value.holds > 0))
                || outputs.any(|value| value.mark != 0)
            {
                if may_wait {
                    work.inputs.iter().for_each(|input| need(self, input.value));
                }
                choices.push(Choice::Run);
            } else {
                choices.push(Choice::Wait);
            }
        }
        // The oldest work that waits stays where it is, so many reads in one step do not move it.
        let waits = |choice: &&Choice| **choice == Choice::Wait;
        let settled = choices.iter().rev().take_while(waits).count();
        choices.truncate(choices.len() - settled);
        if settled > 0 {
            let newer = queue.split_off(settled);
            self.pending = std::mem::replace(&mut queue, newer);
        }
        queue.retain(|work| {
            let choice = choices.pop();
            if choice == Some(Choice::Wait) {
                self.pending.push(work.clone());
            }
            choice == Some(Choice::Run)
        });
        self.backlog = self.backlog.min(self.pending.len());
        needed.iter().for_each(|id| self.values[*id].mark = 0);
        self.defer(queue)
    }

    /// Keeps recorded order, but moves two kinds of work to just before their first reader.
    /// Recomputation waits, or it would save nothing. Changes of state wait so that they follow the
    /// readers of the old state, and every kernel that may cancel them.
    fn defer(&mut self, mut ordered: Vec<Work>) -> Vec<Work> {
        let waits = |work: &Work| work.phase == Phase::Redo || work.effect().comes_last();
        let rest = ordered.split_off(ordered.iter().position(waits).unwrap_or(ordered.len()));
        let mut waiting: Vec<Option<Work>> = Vec::new();
        let mut stack = Vec::new();
        for work in rest {
            if waits(&work) {
                self.mark_all(&work.outputs, waiting.len() as u32 + 1);
                waiting.push(Some(work));
            } else {
                stack.push((work, 0));
                self.emit(&mut stack, &mut waiting, &mut ordered);
            }
        }
        for changes in [false, true] {
            for position in 0..waiting.len() {
                let work =
                    waiting[position].take_if(|work| changes || work.effect() != Effect::Changes);
                stack.extend(work.map(|work| (work, 0)));
                self.emit(&mut stack, &mut waiting, &mut ordered);
            }
        }
        ordered
    }

    /// Moves the work on `stack` to `ordered`, each after the waiting work that it reads. Beside
    /// each is how many of its inputs have been seen to.
    fn emit(
        &mut self,
        stack: &mut Vec<(Work, usize)>,
        waiting: &mut [Option<Work>],
        ordered: &mut Vec<Work>,
    ) {
        while let Some((work, seen)) = stack.last_mut() {
            let mark = |input: &ValueRef| self.values[input.value].mark as usize;
            match work.inputs[*seen..]
                .iter()
                .position(|input| mark(input) != 0)
            {
                Some(skipped) => {
                    *seen += skipped + 1;
                    let producer = waiting[mark(&work.inputs[*seen - 1]) - 1].take();
                    stack.extend(producer.map(|work| (work, 0)));
                }
                None => {
                    self.mark_all(&work.outputs, 0);
                    ordered.extend(stack.pop().map(|(work, _)| work));
                }
            }
        }
    }

    fn mark_all(&mut self, operands: &[ValueRef], mark: u32) {
        operands
            .iter()
            .for_each(|operand| self.values[operand.value].mark = mark);
    }
}
