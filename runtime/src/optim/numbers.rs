//! An update's numbers. They reach the device as one f64 vector, so changing one compiles nothing.

use super::updater::{Target, Updater};
use crate::{
    autodiff::{Expr, Recorder},
    dtype::DType,
    shape::Meta,
};

/// Where each kind starts. The first three have one for each parameter.
#[derive(Clone, Copy)]
pub(super) struct Offsets {
    pub rates: usize,
    pub decays: usize,
    /// One for a parameter that is updated, and otherwise zero.
    pub advances: usize,
    pub max_norm: usize,
    /// The rule's own settings.
    pub own: usize,
}

impl Updater {
    pub fn offsets(&self) -> Offsets {
        let params = self.trained.len();
        Offsets {
            rates: 0,
            decays: params,
            advances: 2 * params,
            max_norm: 3 * params,
            own: 3 * params + 1,
        }
    }

    pub fn decay_of(&self, position: usize) -> f64 {
        let group = &self.groups[self.trained[position].group];
        group.weight_decay.unwrap_or(self.hyper.decay)
    }

    pub fn numbers<'r>(&self, recorder: &'r Recorder, targets: &[Target]) -> Expr<'r> {
        let at = self.offsets();
        let mut numbers = vec![0.0; at.own + self.hyper.own.len()];
        for &Target { position, .. } in targets {
            let group = &self.groups[self.trained[position].group];
            numbers[at.rates + position] = self.hyper.rate * group.lr_scale;
            numbers[at.decays + position] = self.decay_of(position);
            numbers[at.advances + position] = 1.0;
        }
        numbers[at.max_norm] = self.hyper.max_norm;
        numbers[at.own..].copy_from_slice(&self.hyper.own);
        vector(recorder, &numbers)
    }
}

pub(super) fn vector<'r>(recorder: &'r Recorder, numbers: &[f64]) -> Expr<'r> {
    let meta = Meta::new(&[numbers.len()], DType::F64);
    recorder.literal(bytemuck::cast_slice(numbers), meta)
}
