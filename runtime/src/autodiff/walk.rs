//! Walking history backwards.
//!
//! A custom op's gradient is the user's code, which must not run under the engine's lock. So a walk
//! pauses there, and is taken up again with the answer.

use std::collections::BinaryHeap;

use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};

use super::{
    pullback::Pullback,
    recorder::{Expr, Node, Recorder},
    tape::{Detail, Leaf, Link, Origin, Rule, TapeId},
};
use crate::{
    dtype::{DType, Literal},
    error::mistake,
    graph::{Phase, Primitive},
    kernel::Unary,
    shape::Meta,
};

/// A walk starts with room for this many gradients, since moving them is costly.
const USUAL_SUMS: usize = 100;

pub(crate) struct Walk {
    /// The entries to cross, latest first, and how many have been.
    path: Vec<TapeId>,
    crossed: usize,
    /// Those on the path. With no targets, all that it meets are.
    wanted: Option<FxHashSet<TapeId>>,
    /// The entries whose gradients are the result. Without them the result is the parameters'
    /// gradients, which have no history.
    targets: Option<FxHashSet<TapeId>>,
    /// The gradients so far. They are held once each during a pause.
    pub(super) sums: FxHashMap<TapeId, Node>,
}

/// The op that made a value.
pub(crate) enum Maker {
    Primitive(Primitive),
    Softmax,
}

/// Asks for the gradients of a custom op's inputs.
pub(crate) struct Question<'r> {
    pub op: usize,
    /// Its inputs, its output, and the output's gradient.
    pub operands: Vec<Expr<'r>>,
}

/// Marks a gradient as a function of `x` even where it is constant, so that its own derivative is
/// zero rather than "not reached".
const DEPENDS: Rule = Rule {
    needs: &[0],
    apply: |p| p.give(0, |p| p.gradient),
};

impl Walk {
    pub(super) fn new(root: Expr, seed: Expr, targets: Option<&[TapeId]>) -> Walk {
        let path = root.recorder.path(root, targets);
        let mut sums =
            FxHashMap::with_capacity_and_hasher(path.len().min(USUAL_SUMS), FxBuildHasher);
        sums.extend(path.first().map(|root| (*root, seed.node)));
        Walk {
            crossed: 0,
            wanted: targets.map(|_| path.iter().copied().collect()),
            targets: targets.map(|targets| targets.iter().copied().collect()),
            sums,
            path,
        }
    }

    /// From a scalar to `inputs`, for [`Walk::gradients`].
    pub fn to_values(root: Expr, inputs: &[Expr]) -> Walk {
        // A one that is no number of its line, so that two walks from one value are seen to repeat.
        let none = root
            .recorder
            .zeros(Meta::new(&root.seed().shape(), DType::Bool));
        let seed = none.unary(Unary::Not).cast(root.dtype());
        let target = |x: &Expr| {
            x.node.tape.unwrap_or_else(|| {
                mistake!(
                    "the {:?} value to differentiate by has no history. Bring it in with `step.watch(..)` \
                     rather than `step.input(..)`; parameters have history only in a train step",
                    x.meta()
                )
            })
        };
        let walk = Walk::new(root, seed, Some(&Vec::from_iter(inputs.iter().map(target))));
        if let Some(x) = inputs.iter().find(|x| !walk.wants(target(x))) {
            mistake!(
                "this value was not computed from the {:?} value to differentiate by, or the path between \
                 them passes through `detach()`, `stop_grad()` or an integer",
                x.meta()
            );
        }
        walk
    }

    /// From a scalar to every parameter that it reaches, for [`Walk::spend`].
    pub fn to_params(root: Expr) -> Walk {
        root.recorder.phase.set(Phase::Backward);
        Walk::new(root, root.seed(), None)
    }

    fn wants(&self, id: TapeId) -> bool {
        (self.wanted.as_ref()).is_none_or(|wanted| wanted.contains(&id))
    }

    /// Applies rules up to the end, or to a question. `answer` is that to the last question.
    pub fn advance<'r>(
        &mut self,
        recorder: &'r Recorder,
        mut answer: Option<&[Option<Expr<'r>>]>,
    ) -> Option<Question<'r>> {
        let differentiable = self.targets.is_some();
        if !differentiable {
            recorder.phase.set(Phase::Backward);
        }
        if answer.is_some() {
            for sum in self.sums.values() {
                recorder.release(&recorder.borrow(*sum).node);
            }
        }
        let (caller, mut links) = (recorder.site.get(), Vec::new());
        for (position, &id) in self.path.iter().enumerate().skip(self.crossed) {
            let tape = recorder.tape.borrow();
            let entry = &tape.entries[id];
            if let Origin::Leaf(_) = entry.origin {
                continue;
            }
            let is_result = self.targets.as_ref().is_some_and(|all| all.contains(&id));
            let sum = match is_result {
                true => self.sums.get(&id).copied(),
                false => self.sums.remove(&id),
            };
            let Some(sum) = sum else { continue };
            if !entry.sources().any(|source| self.wants(source)) {
                continue;
            }
            let (rule, detail) = match entry.origin.clone() {
                Origin::Op(rule, detail) => (rule, detail),
                Origin::Leaf(_) => continue,
                Origin::Spent(first) => mistake!(
                    "this differentiates history that `backward` at {first} has already spent. Add the \
                     losses and call `backward` once, cut the shared part with `stop_grad()`, or take the \
                     first derivative with `grad`, which spends nothing"
                ),
            };
            links.clear();
            links.extend_from_slice(&entry.links);
            let (inputs, outputs) = links.split_at(entry.inputs);
            // Profiles and memory reports then charge a gradient to the line that it belongs to.
            recorder.site.set(entry.site);
            drop(tape);
            let mut p = Pullback {
                gradient: recorder.expr(sum),
                differentiable,
                detail: &detail,
                id,
                inputs,
                outputs,
                wanted: self.wanted.as_ref(),
                sums: &mut self.sums,
            };
            match (&detail, answer.take()) {
                (&Detail::Custom(op), None) => {
                    let operands = [p.inputs(), vec![p.output(0), p.gradient]].concat();
                    self.sums.insert(id, sum);
                    self.sums.values().for_each(|sum| recorder.retain(sum));
                    self.crossed = position;
                    return Some(Question { op, operands });
                }
                (_, Some(gradients)) => p.give_all(gradients),
                (_, None) => (rule.apply)(&mut p),
            }
        }
        recorder.site.set(caller);
        None
    }

    /// The derivatives by the inputs of [`Walk::to_values`], with their own history.
    pub fn gradients<'r>(&self, inputs: &[Expr<'r>]) -> Vec<Expr<'r>> {
        let gradient = |x: &Expr<'r>| {
            let (recorder, sum) = (x.recorder, x.node.tape.and_then(|id| self.sums.get(&id)));
            let sum = sum.map_or_else(|| recorder.zeros(x.meta()), |sum| recorder.expr(*sum));
            recorder.derive(&[sum], &[sum, *x], DEPENDS, Detail::None)
        };
        inputs.iter().map(gradient).collect()
    }

    /// The gradient for each parameter, in order of first use. This spends the history that was
    /// crossed, and the gradients count as part of that history.
    pub fn spend<'r>(&self, root: Expr<'r>) -> Vec<(u64, Expr<'r>)> {
        let recorder = root.recorder;
        // A parameter that was updated and used again has one leaf for each version.
        let mut gradients = Vec::<(u64, Expr)>::with_capacity(self.sums.len());
        let mut positions = FxHashMap::with_capacity_and_hasher(self.sums.len(), FxBuildHasher);
        let leaf = |id: &TapeId| Some((recorder.param(*id)?, self.sums.get(id)?));
        for (param, sum) in self.path.iter().rev().filter_map(leaf) {
            let position = *positions.entry(param).or_insert(gradients.len());
            match gradients.get_mut(position) {
                Some((_, total)) => *total = *total + recorder.expr(*sum),
                None => gradients.push((param, recorder.expr(*sum))),
            }
        }

        let site = recorder.site.get();
        let (mut tape, mut graph) = (recorder.tape.borrow_mut(), recorder.graph.borrow_mut());
        for id in &self.path {
            tape.spend(&mut graph, *id, site);
        }
        drop((tape, graph));
        let loss = Link {
            meta: root.meta(),
            tape: root.node.tape,
            saved: None,
            weak: false,
        };
        for (_, gradient) in &mut gradients {
            let node = &mut gradient.node;
            node.tape = Some(recorder.enter(node, Origin::Spent(site), [loss].iter().copied(), 1));
        }
        gradients
    }
}

impl Recorder {
    #[inline]
    fn param(&self, id: TapeId) -> Option<u64> {
        match self.tape.borrow().entries[id].origin {
            Origin::Leaf(Leaf::Param(param)) => Some(param),
            _ => None,
        }
    }

    /// The entries between `root` and `targets` (or any leaf), latest first.
    fn path(&self, root: Expr, targets: Option<&[TapeId]>) -> Vec<TapeId> {
        let entries = &self.tape.borrow().entries;
        let earliest =
            targets.and_then(|targets| targets.iter().map(|id| entries[*id].order).min());
        // `backward` usually crosses most of the history, and `grad` perhaps little of it.
        let mut path = Vec::with_capacity(if targets.is_none() { entries.len() } else { 0 });
        let ranked = |id: TapeId| (entries[id].order, id);
        let mut frontier = BinaryHeap::from_iter(root.node.tape.map(ranked));
        // All that lead to an entry come later than it, so its copies leave the heap together.
        while let Some((_, id)) = frontier.pop() {
            if path.last() != Some(&id) {
                path.push(id);
                for source in entries[id].sources().map(ranked) {
                    if Some(source.0) >= earliest {
                        frontier.push(source);
                    }
                }
            }
        }
        if let Some(targets) = targets {
            let mut reaches = FxHashSet::from_iter(targets.iter().copied());
            path.reverse();
            path.retain(|id| {
                if entries[*id]
                    .sources()
                    .any(|source| reaches.contains(&source))
                {
                    reaches.insert(*id);
                }
                reaches.contains(id)
            });
            path.reverse();
        }
        path
    }
}

impl<'r> Expr<'r> {
    fn seed(self) -> Self {
        if self.numel() != 1 || !self.dtype().is_float() {
            mistake!(
                "only a single float has a gradient, and this is {:?}. Reduce it with `sum()` or `mean()`",
                self.meta()
            );
        }
        self.recorder.full(Literal::Float(1.0), self.meta())
    }

    /// The op that computed its elements, if its history shows that within a few moves.
    pub fn made_by(self) -> Option<Maker> {
        const MOVES: usize = 8;
        let entries = &self.recorder.tape.borrow().entries;
        let chain = std::iter::successors(self.node.tape, |id| entries[*id].links.first()?.tape);
        let maker = chain.take(MOVES).find(|id| !entries[*id].only_moves())?;
        match &entries[maker].origin {
            Origin::Op(_, Detail::Primitive(primitive)) => {
                Some(Maker::Primitive(primitive.clone()))
            }
            Origin::Op(_, Detail::Softmax { log: false, .. }) => Some(Maker::Softmax),
            _ => None,
        }
    }

    /// For each of `inputs`, whether this value's history leads to it.
    pub fn reaches(self, inputs: &[Expr<'r>]) -> Vec<bool> {
        let targets = Vec::from_iter(inputs.iter().filter_map(|x| x.node.tape));
        let path = FxHashSet::from_iter(self.recorder.path(self, Some(&targets)));
        inputs
            .iter()
            .map(|x| x.node.tape.is_some_and(|id| path.contains(&id)))
            .collect()
    }
}
