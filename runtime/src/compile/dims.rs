//! The dimensions of a strided view, in their fewest.

use smallvec::SmallVec;

/// A size and its stride.
pub(super) type Dim = (usize, isize);

/// Takes the outermost first, and gives the innermost first. None then has size 1, and no two could
/// be merged.
pub(super) fn merged(dims: impl DoubleEndedIterator<Item = Dim>) -> SmallVec<[Dim; 5]> {
    let mut merged = SmallVec::<[Dim; 5]>::new();
    for (size, stride) in dims.rev().filter(|(size, _)| *size != 1) {
        match merged.last_mut() {
            Some((inner, step)) if *inner as isize * *step == stride => *inner *= size,
            _ => merged.push((size, stride)),
        }
    }
    merged
}
