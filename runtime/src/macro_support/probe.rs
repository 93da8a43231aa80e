//! Telling whether a type holds a step's graph, so that an escape is refused in plain words.
//!
//! A *verdict* is a type: [`Kept`] or `()`. Lookup takes a type that is not yet known for one that
//! can be inspected, so numbers, which are what such types fall back to, have a verdict too.

use std::cell::{Cell, OnceCell, RefCell, RefMut};
use std::collections::{BTreeMap, HashMap, LinkedList, VecDeque, btree_map, hash_map};
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::rc::Rc;
use std::sync::{Arc, Mutex, MutexGuard, RwLock, RwLockWriteGuard, mpsc};

use super::slot::{Pair, Slot, unreached};
use crate::nn::LstmState;
use crate::{Grads, Tensor, Var};

/// The verdict on a type that holds a graph. The compiler prints it.
pub type Kept = Var<'static>;

pub trait Verdict {
    type And<Other: Verdict>: Verdict;
    type Or<Other: Verdict>: Verdict;
}

impl Verdict for Kept {
    type And<Other: Verdict> = Other;
    type Or<Other: Verdict> = Kept;
}

impl Verdict for () {
    type And<Other: Verdict> = ();
    type Or<Other: Verdict> = Other;
}

impl<V: Verdict> Slot<V> {
    pub fn and<Other: Verdict>(self, _: Slot<Other>) -> Slot<V::And<Other>> {
        Slot::unknown()
    }
}

/// A standard container, or a pointer to one. A user's own `push` may well detach.
pub trait Container {
    type Item;
}

/// Where an assigned or returned value goes.
pub struct Outside;
pub const OUTSIDE: Slot<Outside> = Slot::unknown();

impl Container for Outside {
    type Item = ();
}

/// A type whose verdict is known when it is put into a `Destination`.
pub trait Inspect<Destination: ?Sized> {
    type Verdict: Verdict;
}

/// Stands for a `Var` that was given where another type is expected, or a `Tensor` for a `Var`.
pub struct Misfit;

impl<D: ?Sized> Inspect<D> for Misfit {
    type Verdict = Kept;
}

impl<D: Container + ?Sized> Inspect<D> for Var<'_> {
    type Verdict = Kept;
}

impl<D: Container + ?Sized> Inspect<D> for Grads<'_> {
    type Verdict = Kept;
}

macro_rules! harmless {
    ($($plain:ty),*) => {$(
        impl<D: ?Sized> Inspect<D> for $plain {
            type Verdict = ();
        }
    )*};
}
harmless!(
    f32, f64, i8, i16, i32, i64, i128, isize, u8, u16, u32, u64, u128, usize
);
harmless!((), bool, char, String, Tensor);

// A borrowed `Var` may rest in an outer variable that nothing reads later.
impl<D: ?Sized, T: ?Sized> Inspect<D> for &T {
    type Verdict = ();
}

macro_rules! containers {
    ($([$($parameters:tt)*] $container:ty,)*) => {$(
        impl<$($parameters)* T> Container for $container {
            type Item = T;
        }

        impl<$($parameters)* T: Inspect<D>, D: ?Sized> Inspect<D> for $container {
            type Verdict = T::Verdict;
        }
    )*};
}
containers! {
    [] Vec<T>,
    [] VecDeque<T>,
    [] LinkedList<T>,
    [] [T],
    [const N: usize,] [T; N],
    [K, S,] HashMap<K, T, S>,
    [K,] hash_map::Entry<'_, K, T>,
    [K,] BTreeMap<K, T>,
    [K,] btree_map::Entry<'_, K, T>,
    [] LstmState<T>,
    [] Option<T>,
    [E,] Result<T, E>,
    [] Cell<T>,
    [] OnceCell<T>,
    [] RefCell<T>,
    [] Mutex<T>,
    [] RwLock<T>,
    [] mpsc::Sender<T>,
    [] mpsc::SyncSender<T>,
}

macro_rules! pointers {
    ($($pointer:ty),*; owning: $($owner:ty),*) => {
        $(impl<T: Container + ?Sized> Container for $pointer {
            type Item = T::Item;
        })*
        $(impl<T: Inspect<D> + ?Sized, D: ?Sized> Inspect<D> for $owner {
            type Verdict = T::Verdict;
        })*
    };
}
pointers! {
    &T, &mut T, Box<T>, Rc<T>, Arc<T>, RefMut<'_, T>, MutexGuard<'_, T>, RwLockWriteGuard<'_, T>;
    owning: Box<T>, Rc<T>, Arc<T>
}

macro_rules! tuples {
    () => {};
    ($first:ident $($rest:ident)*) => {
        impl<D: ?Sized, $first: Inspect<D>, $($rest),*> Inspect<D> for ($first, $($rest,)*)
        where
            ($($rest,)*): Inspect<D>,
        {
            type Verdict = <$first::Verdict as Verdict>::Or<<($($rest,)*) as Inspect<D>>::Verdict>;
        }
        tuples!($($rest)*);
    };
}
tuples!(T0 T1 T2 T3 T4 T5);

/// Declares one candidate of a choice that gives a slot.
macro_rules! candidates {
    ($($(#[$doc:meta])* $name:ident::$method:ident [$($generics:tt)*] $on:ty => $given:ty;)*) => {$(
        $(#[$doc])*
        pub trait $name {
            type Given: ?Sized;

            fn $method(&self) -> Slot<Self::Given> {
                Slot::unknown()
            }
        }

        impl<$($generics)*> $name for $on {
            type Given = $given;
        }
    )*};
}

candidates! {
    Inspected::chosen_verdict [D: ?Sized, T: Inspect<D> + ?Sized] Pair<D, T> => T::Verdict;
    Uninspected::chosen_verdict [D: ?Sized, T: ?Sized] &Pair<D, T> => ();
}

// The fields of a user's type cannot be named, but auto traits see through them. A `Var` is
// unwind-safe, yet neither `Unpin` nor `Send`. Type parameters and trait objects are not
// unwind-safe, and besides futures hardly anything else is all of that.
candidates! {
    Known::chosen_deep_verdict [D: ?Sized, T: Inspect<D> + ?Sized] &&&&&Pair<D, T> => T::Verdict;
    Movable::chosen_deep_verdict [D: ?Sized, T: Unpin + ?Sized] &&&&Pair<D, T> => ();
    Sendable::chosen_deep_verdict [D: ?Sized, T: Send + ?Sized] &&&Pair<D, T> => ();
    Awaitable::chosen_deep_verdict [D: ?Sized, T: Future + ?Sized] &&Pair<D, T> => ();
    LikeVar::chosen_deep_verdict
        [D: Container + ?Sized, T: UnwindSafe + RefUnwindSafe + ?Sized] &Pair<D, T> => Kept;
    Unknown::chosen_deep_verdict [D: ?Sized, T: ?Sized] Pair<D, T> => ();
}

// For a verdict in mid-function, where a type that is not yet known must be left nearly free.
candidates! {
    EarlyMovable::chosen_early_verdict [D: ?Sized, T: Unpin + ?Sized] &&Pair<D, T> => ();
    EarlyKnown::chosen_early_verdict [D: ?Sized, T: Inspect<D> + ?Sized] &Pair<D, T> => T::Verdict;
    EarlyUnknown::chosen_early_verdict [D: ?Sized, T: ?Sized] Pair<D, T> => ();
}

candidates! {
    IsMisfit::chosen_misfit [] Slot<Misfit> => Kept;
    NoMisfit::chosen_misfit [T: ?Sized] &Slot<T> => ();
}

candidates! {
    Standard::chosen_contents [D: Container + ?Sized] &&Slot<D> => D::Item;
    Lent::chosen_contents [D: ?Sized] &Slot<&mut D> => D;
    Whole::chosen_contents [D: ?Sized] Slot<D> => D;
}

candidates! {
    Reference::chosen_referent [T: ?Sized] Slot<&T> => T;
    NoReference::chosen_referent [T: ?Sized] &Slot<T> => ();
}

/// Hands a value on as it is.
pub struct Fits;

impl Fits {
    pub fn record<T>(&self, _: Slot<T>, _: &T) {}

    #[inline(always)]
    pub fn pass<T>(self, value: T) -> T {
        value
    }
}

/// Passes a `Var` off as the `Wanted` type. The slot that it marks keeps this from compiling.
pub struct Misfits<Wanted>(Slot<Wanted>);

impl<Wanted> Misfits<Wanted> {
    pub fn record<T>(&self, _: Slot<Misfit>, _: &T) {}

    pub fn pass<T>(self, _: T) -> Wanted {
        unreached()
    }
}

/// Tried first. It settles a type that is not yet known just as the plain assignment would.
pub trait Same {
    fn chosen_fit(&self) -> Fits {
        Fits
    }
}

impl<T> Same for &&&&Pair<T, T> {}

/// A type that holds a graph and that no coercion applies to.
pub trait Rigid {}
impl Rigid for Var<'_> {}
impl Rigid for Grads<'_> {}
impl<T: Rigid> Rigid for Option<T> {}
impl<T: Rigid> Rigid for Vec<T> {}
impl<A: Rigid, B> Rigid for (A, B) {}

pub trait Misfitting<Wanted> {
    fn chosen_fit(&self) -> Misfits<Wanted> {
        Misfits(Slot::unknown())
    }
}

impl<Wanted, Given: Rigid> Misfitting<Wanted> for &&&Pair<Wanted, Given> {}
impl<'s> Misfitting<Var<'s>> for &&&Pair<Var<'s>, Tensor> {}
impl<'s> Misfitting<Var<'s>> for &&&Pair<Var<'s>, &Tensor> {}
impl<'a, 's> Misfitting<&'a Var<'s>> for &&&Pair<&'a Var<'s>, Tensor> {}
impl<'a, 's> Misfitting<&'a Var<'s>> for &&&Pair<&'a Var<'s>, &Tensor> {}

/// Every type that a coercion applies to is `Unpin`.
pub trait Coercible {
    fn chosen_fit(&self) -> Fits {
        Fits
    }
}

impl<Wanted, Given: Unpin> Coercible for &&Pair<Wanted, Given> {}

/// A type of any other shape that holds a `Var`, such as `State<Var>` for `State<Tensor>`.
pub trait MisfittingLikeVar<Wanted> {
    fn chosen_fit(&self) -> Misfits<Wanted> {
        Misfits(Slot::unknown())
    }
}

impl<Wanted, Given: UnwindSafe + RefUnwindSafe> MisfittingLikeVar<Wanted> for &Pair<Wanted, Given> {}

pub trait Coerced {
    fn chosen_fit(&self) -> Fits {
        Fits
    }
}

impl<Wanted, Given> Coerced for Pair<Wanted, Given> {}
