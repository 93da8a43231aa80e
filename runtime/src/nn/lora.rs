//! Low-rank adapters on linear layers.

use std::{
    collections::{HashMap, HashSet},
    panic::Location,
    sync::Arc,
};

use parking_lot::Mutex;

use super::{Copier, DeepCopy, Module, State, init, listed, visitor::walk};
use crate::{
    dtype::Number,
    engine::{Form, Held, Store},
    error::{Error, ErrorKind, Result},
    ops::Ops,
    step::Var,
    tensor::{Param, Tensor},
};

/// The settings of [`Module::add_lora`]. A layer then gives `x · weightᵀ + alpha / rank * x · Aᵀ · Bᵀ`, where
/// `A` and `B` are named and start as in `peft`.
///
/// ```
/// use stepscope::prelude::*;
///
/// let model = vec![nn::Linear::new(64, 64), nn::Linear::new(64, 2)];
/// model.add_lora(|name| name == "0", Lora::new(8).alpha(16))?;
/// assert_eq!(model.named_params()[2].0, "0.lora_A.weight");
/// assert_eq!(model.merge_lora()?, 1);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
#[non_exhaustive]
pub struct Lora {
    /// The rows of `A`.
    pub rank: usize,
    /// As [`Lora::alpha`] sets it.
    pub alpha: f64,
    /// As [`Lora::dropout`] sets it.
    pub dropout: f64,
}

impl Lora {
    /// With an alpha equal to the rank, and no dropout.
    ///
    /// # Panics
    /// If the rank is zero.
    #[track_caller]
    pub fn new(rank: usize) -> Self {
        assert!(rank > 0, "an adapter's rank is one at least");
        Lora {
            rank,
            alpha: rank as f64,
            dropout: 0.0,
        }
    }

    /// The adapter counts `alpha / rank` times.
    pub fn alpha(self, alpha: impl Number) -> Self {
        Lora {
            alpha: alpha.literal().float(),
            ..self
        }
    }

    /// Drops this share of the adapter's inputs, in training.
    pub fn dropout(self, rate: impl Number) -> Self {
        Lora {
            dropout: rate.literal().float(),
            ..self
        }
    }

    fn scale(&self) -> f64 {
        self.alpha / self.rank as f64
    }
}

#[derive(Debug)]
pub(super) struct Adapter {
    pub down: Param,
    pub up: Param,
    settings: Lora,
}

impl Adapter {
    /// The weight with the adapter added, both as they are now.
    #[track_caller]
    fn merged(&self, weight: &Param) -> Tensor {
        let ([own, down, up], scale) = (
            [weight, &self.down, &self.up].map(Param::snapshot),
            self.settings.scale(),
        );
        Tensor::deferred(weight.shape(), weight.dtype(), move || {
            &own + up.to_dtype(up.dtype().accumulator()).matmul(&down) * scale
        })
    }

    /// `y` is the layer's own result for `x`.
    #[track_caller]
    pub fn add_to<'s>(&self, y: Var<'s>, x: &Var<'s>) -> Var<'s> {
        let x = if self.settings.dropout > 0.0 {
            x.dropout(self.settings.dropout)
        } else {
            x.clone()
        };
        let change =
            (x.linear(&self.down).linear(&self.up) * self.settings.scale()).to_dtype(y.dtype());
        y + change
    }
}

/// A layer's place for one. A clone is the same place.
#[derive(Clone, Debug, Default)]
pub(super) struct Socket(Arc<Mutex<Option<Arc<Adapter>>>>);

// Its lock is held only to copy or replace a pointer.
impl std::panic::RefUnwindSafe for Socket {}
impl std::panic::UnwindSafe for Socket {}

impl Socket {
    pub fn get(&self) -> Option<Arc<Adapter>> {
        self.0.lock().clone()
    }
}

impl DeepCopy for Socket {
    fn copy_with(&self, copier: &mut Copier) -> Self {
        let copy = self.get().map(|own| Adapter {
            down: own.down.copy_with(copier),
            up: own.up.copy_with(copier),
            settings: own.settings,
        });
        Socket(Arc::new(Mutex::new(copy.map(Arc::new))))
    }
}

struct Layer {
    name: String,
    weight: Param,
    socket: Socket,
}

/// Each once, under the first name by which `pick` accepts it. All the names come with them.
fn layers(
    module: &impl Module,
    pick: &mut dyn FnMut(&str) -> bool,
) -> Result<(Vec<Layer>, Vec<String>)> {
    let (mut picked, mut names, mut seen) = (Vec::new(), Vec::new(), HashSet::new());
    walk(module, &mut |name, layer| {
        names.push(format!("`{name}`"));
        if pick(name) && seen.insert(Arc::as_ptr(&layer.adapter.0)) {
            picked.push(Layer {
                name: name.to_owned(),
                weight: layer.weight.share(),
                socket: layer.adapter.clone(),
            });
        }
    });
    match picked.iter().any(|layer| layer.weight.0.is_only_planned()) {
        true => refuse(
            "inside `plan`, only a module that was made there can gain or lose adapters".to_owned(),
        ),
        false => Ok((picked, names)),
    }
}

fn refuse<T>(message: String) -> Result<T> {
    Err(Error::new(ErrorKind::Usage, message))
}

#[track_caller]
pub(super) fn add(
    module: &impl Module,
    pick: &mut dyn FnMut(&str) -> bool,
    settings: Lora,
) -> Result<usize> {
    let (layers, names) = layers(module, pick)?;
    if layers.is_empty() {
        return refuse(format!(
            "`add_lora` picks no `nn::Linear`; their names are: {}",
            listed(&names)
        ));
    }
    let mut rest = super::members(module);
    rest.retain(|member| member.is_param && !member.adapts);
    if let Some(real) = rest.iter().find(|member| member.store.is_only_planned()) {
        let name = &real.name;
        return refuse(format!(
            "inside `plan`, `add_lora` cannot freeze `{name}`, which was made outside"
        ));
    }
    let mut adapters = Vec::new();
    for Layer {
        name,
        weight,
        socket,
    } in &layers
    {
        let (&[outputs, inputs], None) = (weight.shape(), socket.get()) else {
            return refuse(format!(
                "`{name}` has an adapter already, or a weight that is no matrix"
            ));
        };
        let down = init::uniform(
            [settings.rank, inputs],
            (inputs.max(1) as f64).sqrt().recip(),
        );
        let [down, up] = [down, Tensor::zeros([outputs, settings.rank])]
            .map(|own| own.to_dtype(weight.dtype().accumulator()));
        let (down, up) = (Param::new(down), Param::new(up));
        (&down, &up).to(&weight.device())?;
        adapters.push(Arc::new(Adapter { down, up, settings }));
    }
    for (layer, adapter) in layers.iter().zip(adapters) {
        *layer.socket.0.lock() = Some(adapter);
    }
    (rest.into_iter()).for_each(|member| Param(member.store).set_frozen(true));
    Ok(layers.len())
}

pub(super) fn list(module: &impl Module) -> Vec<(String, Lora)> {
    let mut adapters = Vec::new();
    walk(module, &mut |name, layer| {
        adapters.extend(
            layer
                .adapter
                .get()
                .map(|own| (name.to_owned(), own.settings)),
        );
    });
    adapters
}

/// The layers that have adapters, if merging would change no other.
fn mergeable(module: &impl Module) -> Result<Vec<Layer>> {
    let mut layers = layers(module, &mut |_| true)?.0;
    layers.retain(|layer| layer.socket.get().is_some());
    let mut own_names = HashSet::new();
    let members = walk(module, &mut |name, layer| {
        let is_first = |own: &&Layer| own.weight.0.id == layer.weight.0.id;
        if layers
            .iter()
            .find(is_first)
            .is_some_and(|own| Arc::ptr_eq(&own.socket.0, &layer.adapter.0))
        {
            own_names.insert(format!("{name}.weight").trim_start_matches('.').to_owned());
        }
    });
    for member in members
        .iter()
        .filter(|member| member.names().any(|name| own_names.contains(name)))
    {
        if let Some(other) = member.names().find(|name| !own_names.contains(*name)) {
            return refuse(format!(
                "a weight with an adapter is tied to `{other}`, which merging would change too"
            ));
        }
    }
    Ok(layers)
}

#[track_caller]
pub(super) fn merged_state(module: &impl Module) -> Result<State> {
    let (layers, members, mut state) = (mergeable(module)?, super::members(module), module.state());
    let layers = HashMap::<_, _>::from_iter(layers.iter().map(|layer| (layer.weight.0.id, layer)));
    for member in members {
        let layer = layers.get(&member.store.id);
        if let Some((layer, adapter)) = layer.and_then(|layer| Some((layer, layer.socket.get()?))) {
            state.insert(member.name, adapter.merged(&layer.weight));
        } else if member.adapts {
            state.remove(&member.name);
        }
    }
    Ok(state)
}

/// After a failure, each layer is either merged or as it was, and computes the same.
#[track_caller]
pub(super) fn merge(module: &impl Module) -> Result<usize> {
    let (site, layers) = (Location::caller(), mergeable(module)?);
    for Layer { weight, socket, .. } in &layers {
        let Some(adapter) = socket.get() else {
            continue;
        };
        let form = Form::plain(weight.dtype());
        let sum = adapter
            .merged(weight)
            .storage_as(form, weight.0.place(), site);
        let content = Some(Ok(sum.map_err(Error::delivered)?));
        Store::change_all(&[&weight.0], |claimed| {
            claimed[0].set_held(Held {
                form,
                content,
                birth: None,
            });
            *socket.0.lock() = None;
        });
    }
    Ok(layers.len())
}
