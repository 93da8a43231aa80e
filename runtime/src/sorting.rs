//! One copy of the standard sort for all element types. A copy for each makes the build a tenth longer.

use std::cmp::Ordering;

use smallvec::SmallVec;

type Places = SmallVec<[usize; 16]>;

/// Stable sorts, for all but kernels.
pub(crate) trait Sorting<T> {
    fn order_by<K: Ord>(&mut self, key: impl FnMut(&T) -> K);

    fn order(&mut self)
    where
        T: Ord;
}

impl<T> Sorting<T> for [T] {
    fn order_by<K: Ord>(&mut self, mut key: impl FnMut(&T) -> K) {
        let places = sorted_places(self.len(), &mut |a, b| key(&self[a]).cmp(&key(&self[b])));
        arrange(places, &mut |a, b| self.swap(a, b));
    }

    fn order(&mut self)
    where
        T: Ord,
    {
        let places = sorted_places(self.len(), &mut |a, b| self[a].cmp(&self[b]));
        arrange(places, &mut |a, b| self.swap(a, b));
    }
}

#[inline(never)]
fn sorted_places(len: usize, compare: &mut dyn FnMut(usize, usize) -> Ordering) -> Places {
    let mut places = Places::from_iter(0..len);
    places.sort_by(|a, b| compare(*a, *b));
    places
}

/// Brings the element at `places[i]` to `i`, a cycle at a time.
#[inline(never)]
fn arrange(mut places: Places, swap: &mut dyn FnMut(usize, usize)) {
    for start in 0..places.len() {
        let mut at = start;
        loop {
            let from = std::mem::replace(&mut places[at], at);
            if from == start {
                break;
            }
            swap(at, from);
            at = from;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::random::Position;

    #[test]
    fn it_agrees_with_the_standard_sort() {
        for len in 0..100 {
            let key = |counter| Position { seed: len, counter }.key() % 7;
            let mut expected = Vec::from_iter((0..len).map(|place| (key(place), place)));
            let (mut by_key, mut whole) = (expected.clone(), expected.clone());
            expected.sort();
            by_key.order_by(|(key, _)| *key);
            whole.order();
            assert_eq!((&by_key, &whole), (&expected, &expected));
        }
    }
}
