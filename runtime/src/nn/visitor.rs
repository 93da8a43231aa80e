//! Walking a model's parameters and buffers.

use std::{
    collections::BTreeSet,
    fmt::{self, Display, Write},
    panic::Location,
    sync::Arc,
};

use rustc_hash::FxHashMap;

use super::{Linear, Module, State, require_distinct};
use crate::{
    engine::Store,
    error::Result,
    tensor::{Buffer, Tensor},
};

/// A parameter or buffer, under the first name by which its module reaches it.
pub(crate) struct Member {
    pub name: String,
    /// Its other names, if it is tied.
    pub aliases: Vec<String>,
    pub store: Arc<Store>,
    pub is_param: bool,
    /// It is a part of an adapter.
    pub adapts: bool,
    /// A file may lack it.
    pub is_optional: bool,
}

impl Member {
    pub fn names(&self) -> impl Iterator<Item = &str> {
        std::iter::once(&self.name)
            .chain(&self.aliases)
            .map(String::as_str)
    }
}

/// Refuses members that share a name. A tied one may well be reached twice by the same.
pub(super) fn require_own_names(members: &[Member]) -> Result<()> {
    require_distinct(
        members
            .iter()
            .flat_map(|member| BTreeSet::from_iter(member.names())),
    )
}

/// Collects a module's parameters and buffers. Only a hand-written [`Module`] meets it.
///
/// ```
/// use stepscope::prelude::*;
///
/// struct Scaled(nn::Linear);
///
/// impl Module for Scaled {
///     fn visit(&self, visitor: &mut nn::Visitor<'_>) {
///         visitor.child("inner", &self.0);
///     }
/// }
/// assert_eq!(Scaled(nn::Linear::new(2, 2)).named_params()[0].0, "inner.weight");
/// ```
pub struct Visitor<'a> {
    path: String,
    /// Each store's position among the members, by its id.
    seen: FxHashMap<u64, usize>,
    members: &'a mut Vec<Member>,
    /// It is shown each linear layer, with its name.
    layers: &'a mut dyn FnMut(&str, &Linear),
}

impl Visitor<'_> {
    /// Visits a part of the module under `name`. A module in which two parameters or buffers end up
    /// with one name cannot be saved or loaded.
    pub fn child<M: Module + ?Sized>(&mut self, name: impl Display, module: &M) {
        let length = self.path.len();
        let _ = write!(self.path, "{}{name}", if length > 0 { "." } else { "" });
        module.visit(self);
        self.path.truncate(length);
    }

    pub(super) fn linear(&mut self, layer: &Linear) {
        (self.layers)(&self.path, layer);
        self.child("weight", &layer.weight);
        self.child("bias", &layer.bias);
        let own = self.members.len();
        if let Some(adapter) = layer.adapter.get() {
            self.child("lora_A.weight", &adapter.down);
            self.child("lora_B.weight", &adapter.up);
        }
        self.members[own..]
            .iter_mut()
            .for_each(|member| member.adapts = true);
    }

    /// As [`Visitor::child`], for a buffer that keeps its value if a file lacks it.
    pub(super) fn optional(&mut self, name: &str, buffer: &Buffer) {
        let own = self.members.len();
        self.child(name, buffer);
        self.members[own..]
            .iter_mut()
            .for_each(|member| member.is_optional = true);
    }

    pub(super) fn member(&mut self, store: &Arc<Store>, is_param: bool) {
        if let Some(position) = self.seen.get(&store.id) {
            self.members[*position].aliases.push(self.path.clone());
        } else {
            self.seen.insert(store.id, self.members.len());
            let unnamed = if is_param { "param" } else { "buffer" };
            let name = if self.path.is_empty() {
                unnamed.to_owned()
            } else {
                self.path.clone()
            };
            store.offer_name(&self.path);
            self.members.push(Member {
                name,
                aliases: Vec::new(),
                store: store.clone(),
                is_param,
                adapts: false,
                is_optional: false,
            });
        }
    }
}

impl fmt::Debug for Visitor<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Visitor").finish_non_exhaustive()
    }
}

pub(crate) fn members<M: Module + ?Sized>(module: &M) -> Vec<Member> {
    walk(module, &mut |_, _| {})
}

/// As [`Module::state`]. With `as_stored`, a quantized weight gives its bytes.
#[track_caller]
pub(crate) fn state_of<M: Module + ?Sized>(module: &M, as_stored: bool) -> State {
    let members = members(module);
    if let Err(error) = require_own_names(&members) {
        panic!("state at {}: {error}", Location::caller());
    }
    let stores = Vec::from_iter(members.iter().map(|member| &*member.store));
    let snapshots = Tensor::snapshots_of(&stores, as_stored);
    let names = members.into_iter().map(|member| member.name);
    names.zip(snapshots).collect()
}

pub(super) fn walk<M: Module + ?Sized>(
    module: &M,
    layers: &mut dyn FnMut(&str, &Linear),
) -> Vec<Member> {
    let mut members = Vec::new();
    module.visit(&mut Visitor {
        path: String::new(),
        seen: FxHashMap::default(),
        members: &mut members,
        layers,
    });
    members
}
