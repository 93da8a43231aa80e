//! Where a step runs, and so in what precision.

use std::sync::Arc;

use super::{Engine, Store, StoreRole};
use crate::{
    device::{Device, Precision},
    error::{Error, ErrorKind, mistake},
    memory::Place,
};

impl Engine {
    fn is_placed(&self) -> bool {
        self.anchor.is_some() || self.device.is_cuda()
    }

    /// Moves the work to a GPU that holds one of its inputs, unless its place is already decided.
    pub(super) fn lean_toward(&mut self, place: Place) {
        if place != Place::Cpu && !self.is_placed() {
            self.device = Device::at(place);
        }
    }

    pub(super) fn follow(&mut self, store: &Arc<Store>, place: Place, role: StoreRole) {
        match (role, &self.anchor) {
            (StoreRole::Follower, _) => {}
            (StoreRole::Buffer, _) => self.lean_toward(place),
            (StoreRole::Param { .. }, Some(_)) if place == self.device.place() => {}
            (StoreRole::Param { .. }, Some(anchor)) if anchor.place() != place => mistake!(
                "a step runs on one device, but of its parameters {} is on {place}, and {} is on {}. Move both with `to(&device)`",
                store.describe(),
                anchor.describe(),
                self.device
            ),
            (StoreRole::Param { .. }, _) => {
                (self.device, self.anchor) = (Device::at(place), Some(store.clone()));
                self.require_assumed_precision(store);
            }
        }
    }

    /// A result's type is due when its op is called, so until the step has a device it goes by the
    /// one where its parameters are likely to be.
    fn expected_device(&self) -> &Device {
        match self.is_placed() {
            true => &self.device,
            false => self.likely_device.get_or_init(Device::with_weights),
        }
    }

    pub(super) fn takes_bf16(&self) -> bool {
        self.is_step && self.expected_device().precision().takes_bf16()
    }

    /// Only the device that runs the step can say, since another could not run those products.
    pub(super) fn takes_fp8(&self) -> bool {
        self.is_step && self.anchor.is_some() && self.device.multiplies_in_fp8()
    }

    pub(super) fn takes_tf32(&self) -> bool {
        self.is_step && self.expected_device().precision() == Precision::Tf32
    }

    /// For an op whose result has depended on the precision.
    pub(super) fn keep_to_precision(&mut self) {
        if !self.is_step || self.anchor.is_some() {
            return;
        }
        // TF32 changes no type, so it is no reason to move.
        if self.takes_bf16() != self.device.precision().takes_bf16() {
            self.device = self.expected_device().clone();
        }
        if self.takes_bf16() && self.assumed_bf16.is_none() {
            self.assumed_bf16 = Some((self.recorder.site.get(), self.device.place()));
        }
    }

    fn require_assumed_precision(&mut self, anchor: &Store) {
        if let Some((site, assumed)) = self.assumed_bf16.filter(|_| !self.takes_bf16()) {
            let message = format!(
                "the op at {site} came before the step's first parameter and took the bf16 precision of {assumed}, but \
                 that parameter, {}, is on {}, which is f32. Begin the step with `step.param(..)` of any of its parameters",
                anchor.describe(),
                self.device
            );
            self.fail(Error::new(ErrorKind::Usage, message));
        }
    }
}
