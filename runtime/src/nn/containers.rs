//! The standard containers as modules.

use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    fmt::Display,
    hash::{BuildHasher, Hash},
    marker::PhantomData,
    rc::Rc,
    sync::Arc,
};

use super::{Copier, DeepCopy, Module, Visitor};
use crate::{device::Device, dtype::DType};

macro_rules! pointers {
    ($($pointer:ty),*) => { $(
        impl<M: Module + ?Sized> Module for $pointer {
            fn visit(&self, visitor: &mut Visitor<'_>) {
                (**self).visit(visitor);
            }
        }
    )* };
}
pointers!(&M, &mut M, Box<M>, Rc<M>, Arc<M>);

macro_rules! owners {
    ($($owner:ident),*) => { $(
        impl<M: DeepCopy> DeepCopy for $owner<M> {
            fn copy_with(&self, copier: &mut Copier) -> Self {
                $owner::new((**self).copy_with(copier))
            }
        }
    )* };
}
owners!(Box, Rc, Arc);

macro_rules! sequences {
    ($([$($size:tt)*] $sequence:ty),*) => { $(
        impl<M: Module, $($size)*> Module for $sequence {
            fn visit(&self, visitor: &mut Visitor<'_>) {
                self.iter().enumerate().for_each(|(position, module)| visitor.child(position, module));
            }
        }
    )* };
}
sequences!([] [M], [const N: usize] [M; N], [] Vec<M>, [] VecDeque<M>);

impl<M: DeepCopy, const N: usize> DeepCopy for [M; N] {
    fn copy_with(&self, copier: &mut Copier) -> Self {
        self.each_ref().map(|module| module.copy_with(copier))
    }
}

impl<M: DeepCopy> DeepCopy for Vec<M> {
    fn copy_with(&self, copier: &mut Copier) -> Self {
        self.iter().map(|module| module.copy_with(copier)).collect()
    }
}

impl<M: DeepCopy> DeepCopy for VecDeque<M> {
    fn copy_with(&self, copier: &mut Copier) -> Self {
        self.iter().map(|module| module.copy_with(copier)).collect()
    }
}

impl<M: Module> Module for Option<M> {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        self.iter().for_each(|module| module.visit(visitor));
    }
}

impl<M: DeepCopy> DeepCopy for Option<M> {
    fn copy_with(&self, copier: &mut Copier) -> Self {
        self.as_ref().map(|module| module.copy_with(copier))
    }
}

impl<K: Display, M: Module> Module for BTreeMap<K, M> {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        self.iter()
            .for_each(|(key, module)| visitor.child(key, module));
    }
}

impl<K: Clone + Ord, M: DeepCopy> DeepCopy for BTreeMap<K, M> {
    fn copy_with(&self, copier: &mut Copier) -> Self {
        self.iter()
            .map(|(key, module)| (key.clone(), module.copy_with(copier)))
            .collect()
    }
}

/// In the order of the names, so that it is the same in every run.
impl<K: Display, M: Module, S> Module for HashMap<K, M, S> {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        // Not a map by name, which would hide one of two keys that print alike.
        let mut parts = Vec::from_iter(self.iter().map(|(key, module)| (key.to_string(), module)));
        parts.sort_by(|(one, _), (other, _)| one.cmp(other));
        for (name, module) in parts {
            visitor.child(name, module);
        }
    }
}

impl<K: Clone + Eq + Hash, M: DeepCopy, S: BuildHasher + Default> DeepCopy for HashMap<K, M, S> {
    fn copy_with(&self, copier: &mut Copier) -> Self {
        self.iter()
            .map(|(key, module)| (key.clone(), module.copy_with(copier)))
            .collect()
    }
}

macro_rules! tuples {
    ($(($($position:tt $part:ident),*))*) => { $(
        impl<$($part: Module),*> Module for ($($part,)*) {
            fn visit(&self, visitor: &mut Visitor<'_>) {
                $(visitor.child($position, &self.$position);)*
            }
        }

        impl<$($part: DeepCopy),*> DeepCopy for ($($part,)*) {
            fn copy_with(&self, copier: &mut Copier) -> Self {
                ($(self.$position.copy_with(copier),)*)
            }
        }
    )* };
}
tuples! {
    (0 A)
    (0 A, 1 B)
    (0 A, 1 B, 2 C)
    (0 A, 1 B, 2 C, 3 D)
    (0 A, 1 B, 2 C, 3 D, 4 E)
    (0 A, 1 B, 2 C, 3 D, 4 E, 5 F)
    (0 A, 1 B, 2 C, 3 D, 4 E, 5 F, 6 G)
    (0 A, 1 B, 2 C, 3 D, 4 E, 5 F, 6 G, 7 H)
}

/// Settings that can hold no weights, so a field of these types needs no `#[module(skip)]`.
macro_rules! empty {
    ($($setting:ty $(where $parameter:ident)?),*) => { $(
        impl$(<$parameter>)? Module for $setting {
            fn visit(&self, _: &mut Visitor<'_>) {}
        }

        impl$(<$parameter>)? DeepCopy for $setting {
            fn copy_with(&self, _: &mut Copier) -> Self {
                Clone::clone(self)
            }
        }
    )* };
}
empty!(
    bool, u8, u16, u32, u64, usize, i8, i16, i32, i64, isize, f32, f64
);
empty!((), char, String, DType, Device, PhantomData<T> where T);

impl Module for str {
    fn visit(&self, _: &mut Visitor<'_>) {}
}

impl DeepCopy for &str {
    fn copy_with(&self, _: &mut Copier) -> Self {
        self
    }
}
