//! Making short lists of large items, which `collect` would copy several times each.

use smallvec::{Array, SmallVec};

/// Fills an empty list where it lies.
#[inline(always)]
pub(crate) fn fill<A: Array>(
    list: &mut SmallVec<A>,
    items: impl ExactSizeIterator<Item = A::Item>,
) {
    if items.len() > A::size() {
        return *list = SmallVec::from_vec(items.collect());
    }
    for item in items {
        list.push(item);
    }
}

/// What `make` gives for each of `items`, which are one as a rule.
#[inline(always)]
pub(crate) fn mapped<T, U>(items: &[T], make: impl Fn(&T) -> U) -> SmallVec<[U; 1]> {
    match items {
        [only] => SmallVec::from_buf([make(only)]),
        _ => SmallVec::from_vec(items.iter().map(make).collect()),
    }
}
