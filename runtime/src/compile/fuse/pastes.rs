//! Chains of pastes, which is what `cat`, padding and the gradients of slices are.

use std::{collections::BTreeMap, ops::Range};

use smallvec::SmallVec;

use crate::{
    compile::{dims::merged, program::Program},
    graph::Primitive,
    kernel::{Scalar, Window},
};

/// A window as a box within a dense value. Each entry is a dimension of that value, outermost
/// first: its size, and the range that the window takes.
pub(super) type Frame = SmallVec<[(usize, Range<usize>); 4]>;

/// What a paste's place in its chain tells.
#[derive(Clone, Copy, Default)]
pub(super) struct Link {
    /// It adds to elements that may not be zero.
    pub adds: bool,
    /// It is the first of a chain that overwrites all of its base, which is therefore not needed.
    pub is_fresh: bool,
    /// It follows other pastes, and shares no element with them.
    pub is_apart: bool,
    /// How many pastes there are up to this one.
    pub depth: usize,
}

/// `None` for a window that is empty, out of order, or no box.
pub(super) fn frame(window: &Window, numel: usize) -> Option<Frame> {
    let mut dims = merged(window.shape.iter().copied().zip(window.strides))
        .into_iter()
        .map(|(size, stride)| (size > 0 && stride > 0).then_some((size, stride as usize)))
        .collect::<Option<SmallVec<[_; 4]>>>()?;
    if dims.first().is_none_or(|(_, stride)| *stride > 1) {
        dims.insert(0, (1, 1));
    }
    let mut frame = Frame::new();
    for (i, (len, stride)) in dims.iter().enumerate().rev() {
        let span = dims.get(i + 1).map_or(numel, |(_, outer)| *outer);
        let (size, start) = (span / stride, window.offset % span.max(1) / stride);
        if !span.is_multiple_of(*stride) || start + len > size {
            return None;
        }
        frame.push((size, start..start + len));
    }
    Some(frame)
}

/// A window as the same range of each of a value's stretches of one length.
fn band(window: &Window, numel: usize) -> Option<(usize, Range<usize>)> {
    match &frame(window, numel)?[..] {
        [only] => Some(only.clone()),
        [(size, all), inner] if all.len() == *size => Some(inner.clone()),
        _ => None,
    }
}

struct Chain {
    first: usize,
    is_on_zeros: bool,
    depth: usize,
    /// While all its windows are bands that do not meet: their period, and each one's start and end.
    bands: Option<(usize, BTreeMap<usize, usize>)>,
    covered: usize,
}

/// By position among the works.
pub(super) fn links(program: &Program, producers: &[Option<usize>], uses: &[usize]) -> Vec<Link> {
    let mut links = vec![Link::default(); program.works.len()];
    // By the position of the last paste so far.
    let mut chains = BTreeMap::<usize, Chain>::new();
    for (position, work) in program.works.iter().enumerate() {
        let Primitive::Paste { window, add } = &work.primitive else {
            continue;
        };
        let (base, numel) = (
            work.inputs[0].value as usize,
            work.outputs[0].meta.shape.numel(),
        );
        let (producer, band) = (producers[base], band(window, numel));
        let earlier = producer.filter(|_| uses[base] == 1);
        let mut chain = earlier.and_then(|at| chains.remove(&at)).unwrap_or(Chain {
            first: position,
            is_on_zeros: producer
                .is_some_and(|at| program.works[at].primitive == Primitive::Scalar(Scalar::Zero)),
            depth: 0,
            bands: band.as_ref().map(|(period, _)| (*period, BTreeMap::new())),
            covered: 0,
        });
        let is_clear = window.shape.numel() == 0
            || match (&mut chain.bands, band) {
                (Some((period, taken)), Some((own, range))) if *period == own => {
                    let before = taken.range(..range.end).next_back();
                    before.is_none_or(|(_, end)| *end <= range.start)
                        && taken.insert(range.start, range.end).is_none()
                }
                _ => false,
            };
        let adds = *add && !(chain.is_on_zeros && (is_clear || chain.depth == 0));
        if !is_clear {
            chain.bands = None;
        }
        links[position] = Link {
            adds,
            is_fresh: false,
            is_apart: is_clear && chain.depth > 0,
            depth: chain.depth + 1,
        };
        chain.depth += 1;
        chain.covered += if (is_clear || chain.depth == 1) && !adds {
            window.shape.numel()
        } else {
            0
        };
        links[chain.first].is_fresh |= chain.covered == numel && numel > 0;
        chains.insert(position, chain);
    }
    links
}
