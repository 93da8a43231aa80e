//! Walking history backwards, and what a rule sees of its op.

use rustc_hash::{FxHashMap, FxHashSet};

use super::{
    recorder::{Expr, Node, Recorder},
    tape::{Detail, Leaf, Link, Origin, Rule, TapeId},
};
use crate::{
    dtype::{DType, Literal},
    error::mistake,
    graph::{Phase, Primitive},
    kernel::{Kernel, Scalar},
    shape::Meta,
};

/// One op's part in a backward pass.
pub(super) struct Pullback<'r, 'a> {
    /// The gradient of the op's first output.
    pub gradient: Expr<'r>,
    /// Whether the gradients will themselves have history. Fused gradient kernels give none.
    pub differentiable: bool,
    pub detail: &'a Detail,
    id: TapeId,
    inputs: &'a [Link],
    outputs: &'a [Link],
    wanted: &'a FxHashSet<TapeId>,
    sums: &'a mut FxHashMap<TapeId, Node>,
}

impl<'r> Pullback<'r, '_> {
    pub fn kernel(&self) -> Kernel {
        match self.detail {
            Detail::Primitive(Primitive::Kernel(kernel)) => kernel.clone(),
            _ => unreachable!("the rule belongs to a kernel"),
        }
    }

    pub fn scalar(&self) -> Scalar {
        match self.detail {
            Detail::Primitive(Primitive::Scalar(scalar)) => *scalar,
            _ => unreachable!("the rule belongs to an elementwise op"),
        }
    }

    pub fn input_count(&self) -> usize {
        self.inputs.len()
    }

    pub fn meta(&self, input: usize) -> Meta {
        self.inputs[input].meta
    }

    /// The type of an input's gradient: f32 for an f32 value that the op took as bf16.
    pub fn gradient_dtype(&self, input: usize) -> DType {
        let tape = self.gradient.recorder.tape.borrow();
        self.inputs[input]
            .tape
            .map_or(self.meta(input).dtype, |id| tape.entries[id].meta.dtype)
    }

    pub fn input(&self, position: usize) -> Expr<'r> {
        self.saved(&self.inputs[position], self.inputs[position].tape)
    }

    pub fn inputs(&self) -> Vec<Expr<'r>> {
        (0..self.inputs.len()).map(|i| self.input(i)).collect()
    }

    pub fn output(&self, position: usize) -> Expr<'r> {
        self.saved(
            &self.outputs[position],
            Some(self.id).filter(|_| position == 0),
        )
    }

    fn saved(&self, link: &Link, tape: Option<TapeId>) -> Expr<'r> {
        self.gradient.recorder.expr(Node {
            value: link.saved.expect("the rule declared what it reads"),
            tape: tape.filter(|_| self.differentiable),
            meta: link.meta,
            weak: link.weak,
        })
    }

    fn target(&self, input: usize) -> Option<TapeId> {
        self.inputs[input]
            .tape
            .filter(|id| self.wanted.contains(id))
    }

    /// Adds to an input's gradient, if it is wanted. Broadcasting and casts are undone here.
    pub fn give(&mut self, input: usize, gradient: impl FnOnce(&mut Self) -> Expr<'r>) {
        let Some(id) = self.target(input) else { return };
        let gradient = gradient(self).sum_to(self.meta(input).shape);
        let gradient = gradient.cast(self.gradient_dtype(input));
        let sum = match self.sums.get(&id) {
            Some(sum) => gradient.recorder.expr(*sum) + gradient,
            None => gradient,
        };
        self.sums.insert(id, sum.node);
    }

    /// Takes an input's gradient so far, for a rule that adds to a few of its elements in place.
    pub fn take_sum(&mut self, input: usize) -> Expr<'r> {
        let recorder = self.gradient.recorder;
        match self.target(input).and_then(|id| self.sums.remove(&id)) {
            Some(sum) => recorder.expr(sum),
            None => recorder.zeros(Meta {
                dtype: self.gradient_dtype(input),
                ..self.meta(input)
            }),
        }
    }

    /// Differentiates a fused op by way of the same op written in simpler ones.
    pub fn through(&mut self, composed: impl FnOnce(&[Expr<'r>]) -> Expr<'r>) {
        // Aliases keep the inputs apart even if one was computed from another.
        let inputs: Vec<_> = self.inputs().into_iter().map(Expr::alias).collect();
        let result = composed(&inputs);
        let targets: Vec<_> = inputs.iter().filter_map(|input| input.node.tape).collect();
        let recorder = result.recorder;
        let path = recorder.path(result, Some(&targets));
        let seed = self.gradient.cast(result.dtype());
        let sums = recorder.propagate(&path, seed, true, |id| targets.contains(&id));
        for (position, input) in inputs.iter().enumerate() {
            if let Some(sum) = input.node.tape.and_then(|id| sums.get(&id)) {
                self.give(position, |_| recorder.expr(*sum));
            }
        }
    }
}

/// Marks a gradient as a function of `x` even where it is constant, so that its own derivative is
/// zero rather than "not reached".
const DEPENDS: Rule = Rule {
    needs: &[0],
    apply: |p| p.give(0, |p| p.gradient),
};

impl Recorder {
    /// The entries between `root` and `targets` (or any leaf), latest first.
    fn path(&self, root: Expr, targets: Option<&[TapeId]>) -> Vec<TapeId> {
        let entries = &self.tape.borrow().entries;
        let earliest =
            targets.and_then(|targets| targets.iter().map(|id| entries[*id].order).min());
        let mut path = Vec::from_iter(root.node.tape);
        let mut seen = FxHashSet::from_iter(root.node.tape);
        let mut next = 0;
        while let Some(&id) = path.get(next) {
            let sources = entries[id]
                .sources()
                .filter(|id| Some(entries[*id].order) >= earliest);
            path.extend(sources.filter(|id| seen.insert(*id)));
            next += 1;
        }
        path.sort_unstable_by_key(|id| entries[*id].order);
        if let Some(targets) = targets {
            let mut reaches = FxHashSet::from_iter(targets.iter().copied());
            path.retain(|id| {
                if entries[*id]
                    .sources()
                    .any(|source| reaches.contains(&source))
                {
                    reaches.insert(*id);
                }
                reaches.contains(id)
            });
        }
        path.reverse();
        path
    }

    /// Applies the rules along `path`, and gives the gradients of the entries that `kept` names.
    fn propagate<'r>(
        &'r self,
        path: &[TapeId],
        seed: Expr<'r>,
        differentiable: bool,
        kept: impl Fn(TapeId) -> bool,
    ) -> FxHashMap<TapeId, Node> {
        let wanted = FxHashSet::from_iter(path.iter().copied());
        let mut sums = FxHashMap::from_iter(path.first().map(|root| (*root, seed.node)));
        let (caller, mut links) = (self.site.get(), Vec::new());
        for &id in path {
            let sum = if kept(id) {
                sums.get(&id).copied()
            } else {
                sums.remove(&id)
            };
            let Some(sum) = sum else { continue };
            let tape = self.tape.borrow();
            let entry = &tape.entries[id];
            if !entry.sources().any(|source| wanted.contains(&source)) {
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
            links.clone_from(&entry.links);
            let (inputs, outputs) = links.split_at(entry.inputs);
            // Profiles and memory reports then charge a gradient to the line that it belongs to.
            self.site.set(entry.site);
            drop(tape);
            (rule.apply)(&mut Pullback {
                gradient: self.expr(sum),
                differentiable,
                detail: &detail,
                id,
                inputs,
                outputs,
                wanted: &wanted,
                sums: &mut sums,
            });
        }
        self.site.set(caller);
        sums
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

    /// For each of `inputs`, whether this value's history leads to it.
    pub fn reaches(self, inputs: &[Expr<'r>]) -> Vec<bool> {
        let targets = Vec::from_iter(inputs.iter().filter_map(|x| x.node.tape));
        let path = FxHashSet::from_iter(self.recorder.path(self, Some(&targets)));
        inputs
            .iter()
            .map(|x| x.node.tape.is_some_and(|id| path.contains(&id)))
            .collect()
    }

    /// The derivatives of this scalar by each of `inputs`, with their own history.
    pub fn gradients(self, inputs: &[Expr<'r>]) -> Vec<Self> {
        let (recorder, seed) = (self.recorder, self.seed());
        let target = |x: &Expr| {
            x.node.tape.unwrap_or_else(|| {
                mistake!(
                    "the {:?} value to differentiate by has no history. Bring it in with `step.watch(..)` \
                     rather than `step.input(..)`; parameters have history only in a train step",
                    x.meta()
                )
            })
        };
        let targets: Vec<_> = inputs.iter().map(target).collect();
        let path = recorder.path(self, Some(&targets));
        let (kept, reached) = (FxHashSet::from_iter(&targets), FxHashSet::from_iter(&path));
        let sums = recorder.propagate(&path, seed, true, |id| kept.contains(&id));
        let gradient = |(x, id): (&Expr<'r>, &TapeId)| {
            if !reached.contains(id) {
                mistake!(
                    "this value was not computed from the {:?} value to differentiate by, or the path between \
                     them passes through `detach()`, `stop_grad()` or an integer",
                    x.meta()
                );
            }
            let sum = sums
                .get(id)
                .map_or_else(|| recorder.zeros(x.meta()), |sum| recorder.expr(*sum));
            recorder.derive(&[sum], &[sum, *x], DEPENDS, Detail::None)
        };
        inputs.iter().zip(&targets).map(gradient).collect()
    }

    /// The gradient of this scalar for each parameter that it reaches, in order of first use. It
    /// spends the history that it crosses, and the gradients count as part of that history.
    pub fn backward(self) -> Vec<(u64, Self)> {
        let recorder = self.recorder;
        let forward = recorder.phase.replace(Phase::Backward);
        let seed = self.seed();
        let path = recorder.path(self, None);
        let param = |id: TapeId| match recorder.tape.borrow().entries[id].origin {
            Origin::Leaf(Leaf::Param(param)) => Some(param),
            _ => None,
        };
        let sums = recorder.propagate(&path, seed, false, |id| param(id).is_some());

        // A parameter that was updated and used again has one leaf for each version.
        let (mut gradients, mut positions) = (Vec::<(u64, Self)>::new(), FxHashMap::default());
        for (param, sum) in path
            .iter()
            .rev()
            .filter_map(|id| param(*id).zip(sums.get(id)))
        {
            let position = *positions.entry(param).or_insert(gradients.len());
            match gradients.get_mut(position) {
                Some((_, total)) => *total = *total + recorder.expr(*sum),
                None => gradients.push((param, recorder.expr(*sum))),
            }
        }
        recorder.phase.set(forward);

        let site = recorder.site.get();
        for id in path {
            recorder
                .tape
                .borrow_mut()
                .spend(&mut recorder.graph.borrow_mut(), id, site);
        }
        let loss = Link {
            meta: self.meta(),
            tape: self.node.tape,
            saved: None,
            weak: false,
        };
        for (_, gradient) in &mut gradients {
            *gradient = recorder.with_origin(gradient.node, Origin::Spent(site), vec![loss], 1);
        }
        gradients
    }
}
