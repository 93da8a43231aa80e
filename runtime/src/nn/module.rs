//! What every model can do.

use std::{collections::BTreeMap, panic::Location, path::Path};

use super::{
    Copier, DeepCopy, Lora, State, Weights, average, forms, lora, picking,
    visitor::{Visitor, members, require_own_names, state_of},
};
use crate::{
    device::Device,
    dtype::{DType, Number},
    engine::Store,
    error::Result,
    kernel::Quantization,
    step::{Grads, Var},
    tensor::{Buffer, Param},
};

/// Anything with parameters or buffers. Derive it: every field is then visited, so no layer can be
/// hidden from an optimizer, unless it is marked `#[module(skip)]`.
///
/// [`Param`] and [`Buffer`] are modules, and so are references, boxes, arrays, `Vec`s, options, tuples
/// and maps of modules. Numbers and strings are modules with nothing in them.
///
/// ```
/// use stepscope::prelude::*;
///
/// #[derive(Module)]
/// struct Mlp { hidden: nn::Linear, out: nn::Linear }
///
/// let model = Mlp { hidden: nn::Linear::new(4, 8), out: nn::Linear::new(8, 1) };
/// model.to(&Device::best())?;
/// assert_eq!(model.named_params()[0].0, "hidden.weight");
/// assert_eq!(model.num_params(), 49);
/// # Ok::<(), Error>(())
/// ```
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a module, so its weights would not be trained, moved or saved",
    note = "put `#[derive(Module)]` on it; hold a `Tensor` in a `Param` or a `Buffer`; or mark the field `#[module(skip)]` if it has no weights"
)]
pub trait Module {
    /// Shows each part to the visitor.
    fn visit(&self, visitor: &mut Visitor<'_>);

    /// Each parameter once, with a name such as `blocks.0.norm.weight`, in the order of the fields.
    fn named_params(&self) -> Vec<(String, Param)> {
        let params = members(self).into_iter().filter(|member| member.is_param);
        params
            .map(|member| (member.name, Param(member.store)))
            .collect()
    }

    /// The parameters that `pick` accepts under any of their names, and the rest. Each half is a
    /// module that keeps the names, so two optimizers can share a model.
    ///
    /// # Panics
    /// If two parameters or buffers have one name.
    #[track_caller]
    fn split_params(
        &self,
        mut pick: impl FnMut(&str, &Param) -> bool,
    ) -> (BTreeMap<String, Param>, BTreeMap<String, Param>)
    where
        Self: Sized,
    {
        let members = members(self);
        if let Err(error) = require_own_names(&members) {
            panic!("split_params at {}: {error}", Location::caller());
        }
        let (mut picked, mut rest) = (BTreeMap::new(), BTreeMap::new());
        for member in members.into_iter().filter(|member| member.is_param) {
            let param = Param(member.store.clone());
            let is_picked = member.names().any(|name| pick(name, &param));
            if is_picked { &mut picked } else { &mut rest }.insert(member.name, param);
        }
        (picked, rest)
    }

    /// How many numbers the parameters hold.
    fn num_params(&self) -> usize {
        self.named_params()
            .iter()
            .map(|(_, param)| param.0.shape.numel())
            .sum()
    }

    /// A table of the parameters and buffers, with their shapes, devices and totals.
    fn summary(&self) -> String {
        super::summary::table(&members(self))
    }

    /// Moves the parameters and buffers. Steps then run there, and optimizer state follows at its
    /// next update. What a GPU has no room for lives on its host, and streams through it. If they do not
    /// fit at all, all stay where they were.
    fn to(&self, device: &Device) -> Result<()> {
        device.take_parked()?;
        let members = members(self);
        let stores = Vec::from_iter(members.iter().map(|member| &*member.store));
        let moved = stores.iter().map(|store| store.copy_on(device.place()));
        let moved = moved
            .collect::<Result<Vec<_>>>()
            .map_err(|error| error.delivered())?;
        Store::change_all(&stores, |claimed| {
            for (store, storage) in claimed.iter().zip(moved) {
                storage.into_iter().for_each(|storage| store.set(storage));
            }
        });
        Ok(())
    }

    /// Converts the float parameters and buffers, or else none. Do it before [`Module::to`], and a large
    /// weight never exists in another type. Optimizers round bf16 weights at random, so that small updates
    /// count, and keep their moments in f32.
    #[track_caller]
    fn to_dtype(&self, dtype: DType) -> Result<()>
    where
        Self: Sized,
    {
        forms::to_dtype(members(self), dtype)
    }

    /// Stores in few bits the matrices and larger parameters whose names `pick` accepts, but for adapters,
    /// and says how many they are. They are frozen for good. Ops and snapshots see them as floats of
    /// their type, and whatever is loaded into them is quantized.
    #[track_caller]
    fn quantize(&self, pick: impl FnMut(&str) -> bool, quantization: Quantization) -> Result<usize>
    where
        Self: Sized,
    {
        forms::quantize(members(self), pick, quantization)
    }

    /// Gives an adapter to each [`Linear`](super::Linear) whose name, such as `blocks.0.query`, `pick` accepts, and says
    /// how many they are. All but the adapters is frozen, so make the optimizer afterwards. It is an
    /// error if none is picked, or one has an adapter already.
    #[track_caller]
    fn add_lora(&self, mut pick: impl FnMut(&str) -> bool, settings: Lora) -> Result<usize>
    where
        Self: Sized,
    {
        lora::add(self, &mut pick, settings)
    }

    /// Adds each adapter into its weight and removes it, and says how many there were. A quantized
    /// weight becomes floats again, since rounding would lose what was learned.
    #[track_caller]
    fn merge_lora(&self) -> Result<usize>
    where
        Self: Sized,
    {
        lora::merge(self)
    }

    /// The name of each [`Linear`](super::Linear) that has an adapter, with its settings.
    fn adapters(&self) -> Vec<(String, Lora)>
    where
        Self: Sized,
    {
        lora::list(self)
    }

    /// The [`Module::state`] that [`Module::merge_lora`] would leave. The module stays as it is, and each
    /// sum takes memory only while it is read.
    #[track_caller]
    fn merged_state(&self) -> Result<State>
    where
        Self: Sized,
    {
        lora::merged_state(self)
    }

    /// Snapshots of the parameters and buffers. They cost memory only once training moves on.
    ///
    /// # Panics
    /// If two of them have one name.
    #[track_caller]
    fn state(&self) -> State {
        state_of(self, false)
    }

    /// Sets the parameters and buffers, keeping their types and devices. If any name is missing or
    /// left over, or a shape differs, the error lists them and nothing changes.
    #[track_caller]
    fn load_state(&self, state: impl AsRef<State>) -> Result<()>
    where
        Self: Sized,
    {
        Weights::from(state.as_ref().clone()).load_into(self)
    }

    /// Writes the parameters and buffers to a safetensors file with checksums, which PyTorch can
    /// load. The file is replaced in one move, so a kill or a full disk leaves the old one whole.
    #[track_caller]
    fn save(&self, path: impl AsRef<Path>) -> Result<()>
    where
        Self: Sized,
    {
        require_own_names(&members(self))?;
        self.state().save(path)
    }

    /// As [`Module::load_state`], from anything that [`Weights::open`] takes. Each tensor is read
    /// straight over the old one, so the device needs no more memory. A damaged file changes nothing.
    ///
    /// To rename tensors or load only some, use [`Weights`].
    #[track_caller]
    fn load(&self, path: impl AsRef<Path>) -> Result<()>
    where
        Self: Sized,
    {
        Weights::open(path)?.load_into(self)
    }

    /// Freezes the parameters whose names `pick` accepts, so that they get no gradient, and says how
    /// many it accepted.
    #[track_caller]
    fn freeze(&self, pick: impl FnMut(&str) -> bool) -> usize
    where
        Self: Sized,
    {
        picking::set_frozen(members(self), pick, true)
    }

    /// Undoes [`Module::freeze`] for the parameters whose names `pick` accepts.
    #[track_caller]
    fn unfreeze(&self, pick: impl FnMut(&str) -> bool) -> usize
    where
        Self: Sized,
    {
        picking::set_frozen(members(self), pick, false)
    }

    /// A module with the same values that trains independently. Tied weights stay tied.
    #[must_use]
    #[track_caller]
    fn deep_copy(&self) -> Self
    where
        Self: DeepCopy,
    {
        self.copy_with(&mut Copier::new())
    }

    /// Moves each parameter and buffer this share of the way to `other`'s, as an exponential moving
    /// average does with `1 - decay`. Integer buffers are copied, and bf16 is rounded at random, so that
    /// small moves count. If that fails, the old values stay and this thread's next step or read returns the error.
    ///
    /// # Panics
    /// If the two differ in their names or shapes, or in a quantized weight.
    #[track_caller]
    fn lerp_from(&self, other: &(impl Module + ?Sized), weight: impl Number)
    where
        Self: Sized,
    {
        average::lerp(
            members(self),
            members(other),
            other.state(),
            weight.literal().float(),
        );
    }
}

impl Module for Param {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        visitor.member(&self.0, true);
    }
}

impl Module for Buffer {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        visitor.member(&self.0, false);
    }
}

impl<'s> Var<'s> {
    /// As [`Var::grad`], by each of a module's parameters that this scalar reaches. Unlike those of
    /// [`Var::backward`], these gradients have history and spend none, as meta-learning needs.
    ///
    /// # Panics
    /// If this is not a single float, or reaches none of them.
    #[track_caller]
    pub fn grads(&self, module: &(impl Module + ?Sized)) -> Grads<'s> {
        self.grads_of(
            module
                .named_params()
                .into_iter()
                .map(|(_, param)| param)
                .collect(),
        )
    }
}
