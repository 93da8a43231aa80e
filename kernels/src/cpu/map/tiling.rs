//! Cutting a domain into tiles. The cuts, and so the order of every sum, depend on its axis alone.

use std::{borrow::Cow, ops::Range};

use super::TILE;
use crate::{
    cpu::team::{GRAIN, share},
    kernel::{Axis, Map, Sizes},
};

/// Rows are taken a *band* at a time, and a band's points a tile at a time.
#[derive(Clone, Copy)]
pub(super) struct Tiling {
    axis: Axis,
    /// The largest tile. Its points are neighbours in the domain's order, and so are its rows.
    pub tile: Axis,
    pub bands: usize,
    /// How many tasks share a band, when there are too few bands to share the work.
    pub pieces: usize,
}

/// Some rows, and the points of the first tile along them.
pub(super) struct Band {
    pub rows: Range<usize>,
    pub first_point: usize,
    pub tile: Axis,
}

impl Tiling {
    pub fn new(axis: Axis) -> Self {
        const WANTED_TASKS: usize = 32;
        let inner = axis.inner.min(TILE);
        let len = axis.len.min(TILE / inner);
        let is_whole = (len, inner) == (axis.len, axis.inner);
        let outer = if is_whole {
            axis.outer.min(TILE / (len * inner))
        } else {
            1
        };
        let bands = axis.outer.div_ceil(outer) * axis.inner.div_ceil(inner);
        Tiling {
            axis,
            tile: Axis { outer, len, inner },
            bands,
            pieces: (WANTED_TASKS / bands).min(axis.len * inner / GRAIN).max(1),
        }
    }

    pub fn tiles_in_a_band(&self) -> usize {
        self.axis.len.div_ceil(self.tile.len)
    }

    pub fn band(&self, number: usize) -> Band {
        let Axis { outer, len, inner } = self.axis;
        let across = inner.div_ceil(self.tile.inner);
        let (slab, column) = (
            number / across * self.tile.outer,
            number % across * self.tile.inner,
        );
        let tile = Axis {
            outer: self.tile.outer.min(outer - slab),
            len: self.tile.len,
            inner: self.tile.inner.min(inner - column),
        };
        let first_row = slab * inner + column;
        Band {
            rows: first_row..first_row + tile.outer * tile.inner,
            first_point: slab * len * inner + column,
            tile,
        }
    }

    /// The first point and the geometry of each tile in one piece of a band.
    pub fn tiles(&self, band: &Band, piece: usize) -> impl Iterator<Item = (usize, Axis)> {
        share(self.tiles_in_a_band(), self.pieces, piece).map(|number| {
            let done = number * self.tile.len;
            let len = self.tile.len.min(self.axis.len - done);
            (
                band.first_point + done * self.axis.inner,
                Axis { len, ..band.tile },
            )
        })
    }
}

/// The same map, visited in blocks if it transposes, so that each tile uses whole cache lines.
pub(super) fn in_blocks(map: &Map) -> Cow<'_, Map> {
    const LINE: usize = 16;
    let crosswise = map
        .accesses()
        .find_map(|access| access.crosswise(&map.domain));
    let Some(dim) = crosswise.filter(|_| !map.domain.reduces() && map.domain.numel() > GRAIN)
    else {
        return Cow::Borrowed(map);
    };
    let mut blocked = map.clone();
    // A side that does not divide stays whole.
    let last = blocked.domain.rank() - 1;
    let _ = blocked.split(last, TILE / LINE) || blocked.split(last, LINE);
    let dim = dim + usize::from(blocked.split(dim, LINE));
    let mut order = Sizes::from_iter((0..blocked.domain.rank()).filter(|other| *other != dim));
    order.insert(order.len() - 1, dim);
    blocked.permute(&order);
    Cow::Owned(blocked)
}
