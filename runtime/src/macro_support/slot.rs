//! Types as values, so that an expansion can talk about a type that it cannot name.

use std::marker::PhantomData;

/// Stands for `T` and holds nothing, so it is `Copy` and `Send` whatever `T` is.
pub struct Slot<T: ?Sized>(PhantomData<fn(&T)>);

/// A value of type `Given` where `Wanted` is expected, or is added to.
pub struct Pair<Wanted: ?Sized, Given: ?Sized>(Slot<Wanted>, Slot<Given>);

impl<T: ?Sized> Clone for Slot<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T: ?Sized> Copy for Slot<T> {}

impl<T: ?Sized> Slot<T> {
    pub const fn unknown() -> Self {
        Slot(PhantomData)
    }

    pub fn tie(self, _: *const T) {}

    pub fn given<Given>(self, _: &Given) -> Pair<T, Given> {
        self.receiving(Slot::unknown())
    }

    pub fn receiving<Given: ?Sized>(self, given: Slot<Given>) -> Pair<T, Given> {
        Pair(self, given)
    }
}

impl<T> Slot<T> {
    /// A `T`, for code that never runs.
    pub fn value(self) -> T {
        unreached()
    }
}

impl<Total, Given> Slot<Pair<Total, Given>> {
    pub fn pair(self, _: *const Total, given: &Given) -> Pair<Total, Given> {
        Slot::unknown().given(given)
    }
}

/// Hides what follows from the borrow checker.
pub fn unreached() -> ! {
    unreachable!("this code is only type-checked")
}

#[inline(always)]
pub fn second<T>((): (), value: T) -> T {
    value
}

#[inline(always)]
pub fn same<T>(value: T) -> T {
    value
}
