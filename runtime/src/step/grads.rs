//! The gradients of one loss.

use std::{fmt, vec};

use smallvec::smallvec;

use super::{ParamName, Step, ToArgument, Var};
use crate::{
    dtype::DType,
    error::{Error, ErrorKind, blame, mistake},
    kernel::Unary,
    sorting::Sorting,
    tensor::Param,
};

/// Gradients by parameter, from [`Var::backward`]. They belong to step `'s`; nothing is stored on
/// the parameters, so there is nothing to zero.
///
/// ```
/// use stepscope::prelude::*;
///
/// #[train_step(call)]
/// fn descend(w: &Param) {
///     for (param, grad) in step.param(w).sqr().sum().backward().iter() {
///         step.assign(param, step.param(param) - grad * 0.25);
///     }
/// }
///
/// let w = Param::new(Tensor::scalar(2.0));
/// descend(&w);
/// assert_eq!(w.snapshot().item()?, 1.0);
/// # Ok::<(), Error>(())
/// ```
#[must_use = "gradients change nothing until an optimizer takes them: `opt.step(grads)?`"]
pub struct Grads<'s> {
    step: &'s Step,
    /// Sorted by the parameters' ids, which is the order of their creation.
    pairs: Vec<(Param, Var<'s>)>,
    /// From a restored `GradSum`, for parameters that it has not met since.
    by_name: Vec<(ParamName, Var<'s>)>,
    /// The f64 sum of a `GradSum`'s weights, by which these count in a mean over ranks.
    pub(crate) weight: Option<Var<'s>>,
    /// Whether they are from [`Var::grads`], and so a part of this rank's own loss.
    pub(super) has_history: bool,
}

impl<'s> Grads<'s> {
    pub(crate) fn new(step: &'s Step, mut pairs: Vec<(Param, Var<'s>)>) -> Self {
        pairs.order_by(|(param, _)| param.0.id);
        Grads {
            step,
            pairs,
            by_name: Vec::new(),
            weight: None,
            has_history: false,
        }
    }

    pub(crate) fn weighing(self, weight: Option<Var<'s>>) -> Self {
        Grads { weight, ..self }
    }

    pub(crate) fn with_named(self, by_name: Vec<(ParamName, Var<'s>)>) -> Self {
        Grads { by_name, ..self }
    }

    pub(crate) fn get(&self, param: &Param) -> Option<&Var<'s>> {
        if let Ok(position) = self
            .pairs
            .binary_search_by_key(&param.0.id, |(param, _)| param.0.id)
        {
            return Some(&self.pairs[position].1);
        }
        let found = ParamName::find(
            &param.0,
            self.by_name.iter().map(|(name, _)| name).enumerate(),
        );
        let found = found.inspect_err(|error| self.step.core.refuse(error.clone()));
        Some(&self.by_name[found.ok()??].1)
    }

    pub(crate) fn params(&self) -> impl Iterator<Item = &Param> {
        self.pairs.iter().map(|(param, _)| param)
    }

    /// The step that they belong to.
    pub fn step(&self) -> &'s Step {
        self.step
    }

    /// The gradient for `param`, unless the loss does not depend on it or it is frozen.
    pub fn of(&self, param: &Param) -> Option<Var<'s>> {
        self.get(param).cloned()
    }

    /// Each parameter with its gradient, in the order in which the parameters were made.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&Param, Var<'s>)> + Clone {
        if let Some((name, _)) = self.by_name.first() {
            let message = format!(
                "these gradients cannot be listed: the `GradSum` was restored, and has not met {name} since. \
                 Give them to an optimizer, or ask for each with `of`"
            );
            self.step.core.refuse(Error::new(ErrorKind::Usage, message));
        }
        self.pairs
            .iter()
            .map(|(param, gradient)| (param, gradient.clone()))
    }

    /// How many parameters have a gradient.
    pub fn len(&self) -> usize {
        self.pairs.len() + self.by_name.len()
    }

    /// Whether none has.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The Euclidean norm of all the gradients together, with no history.
    ///
    /// For a replicated model it is the norm of the ranks' mean, which the update uses and clips. That
    /// costs a reduction of its own. Gradients with history, from [`Var::grads`], stay the rank's own.
    #[track_caller]
    pub fn norm(&self) -> Var<'s> {
        let (shared, covered) = self.norm_over_ranks();
        let own = (self.pairs.iter()).filter(|(param, _)| !covered.contains(&param.0.id));
        let named = self
            .by_name
            .iter()
            .filter(|_| shared.is_none())
            .map(|(_, gradient)| gradient);
        let values = own
            .map(|(_, gradient)| gradient)
            .chain(named)
            .chain(&shared);
        let arguments = Vec::from_iter(values.map(|value| value.argument()));
        let dtypes = self
            .pairs
            .iter()
            .map(|(_, gradient)| gradient.node.meta.dtype);
        let dtype = dtypes.fold(DType::F32, DType::promote);
        let norm = self.step.record("norm", &arguments, &mut |recording, x| {
            let square_sum = recording.recorder.square_sum(x);
            smallvec![square_sum.unary(Unary::Sqrt).cast(dtype)]
        });
        { norm }.remove(0)
    }

    /// These gradients, each replaced by what `change` makes of it.
    ///
    /// # Panics
    /// If that has another shape.
    #[track_caller]
    pub fn map(&self, mut change: impl FnMut(&Param, Var<'s>) -> Var<'s>) -> Self {
        let pairs = Vec::from_iter(
            self.iter()
                .map(|(param, gradient)| (param.share(), change(param, gradient))),
        );
        blame("map", || {
            for (param, gradient) in &pairs {
                self.step.own(gradient.step(), gradient.node);
                if gradient.shape() != param.shape() {
                    mistake!(
                        "a gradient of shape {:?} does not fit a parameter of shape {:?}",
                        gradient.shape(),
                        param.shape()
                    );
                }
            }
        });
        Grads {
            pairs,
            by_name: Vec::new(),
            weight: self.weight.clone(),
            ..*self
        }
    }
}

impl<'a, 's> IntoIterator for &'a Grads<'s> {
    type Item = (&'a Param, Var<'s>);
    type IntoIter = vec::IntoIter<Self::Item>;

    fn into_iter(self) -> Self::IntoIter {
        Vec::from_iter(self.iter()).into_iter()
    }
}

impl<'s> IntoIterator for Grads<'s> {
    type Item = (Param, Var<'s>);
    type IntoIter = vec::IntoIter<Self::Item>;

    fn into_iter(self) -> Self::IntoIter {
        Vec::from_iter(self.iter().map(|(param, grad)| (param.share(), grad))).into_iter()
    }
}

impl Clone for Grads<'_> {
    fn clone(&self) -> Self {
        let pairs = self
            .pairs
            .iter()
            .map(|(param, grad)| (param.share(), grad.clone()));
        Grads {
            by_name: self.by_name.clone(),
            step: self.step,
            pairs: pairs.collect(),
            weight: self.weight.clone(),
            has_history: self.has_history,
        }
    }
}

impl fmt::Debug for Grads<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "Grads(of {} parameters)", self.len())
    }
}
