//! One map's part of a launch: the host's side of `Member`.

use std::borrow::Cow;

use super::geometry::Geometry;
use crate::{
    backend::cuda::{card::Card, codegen::MapCode},
    kernel::{Map, Op, Sizes, When},
};

/// What an address is of.
#[derive(Clone, Copy)]
pub(super) enum Operand {
    Input(u32),
    Output(u32),
    Workspace,
}

pub(super) struct Member<'a> {
    map: Cow<'a, Map>,
    pub geometry: Geometry,
    workspace_offset: usize,
}

/// Puts the dimension along which a crosswise operand lies next to the innermost.
fn ready_for_tiles(map: &Map) -> Cow<'_, Map> {
    let rank = map.domain.rank();
    match map
        .accesses()
        .find_map(|access| access.crosswise(&map.domain))
    {
        Some(dim) if dim + 2 < rank && !map.domain.reduces() => {
            let (mut map, mut order) = (map.clone(), Sizes::from_iter(0..rank));
            order[dim..rank - 1].rotate_left(1);
            map.permute(&order);
            Cow::Owned(map)
        }
        _ => Cow::Borrowed(map),
    }
}

impl<'a> Member<'a> {
    pub fn new(map: &'a Map, when: When, card: &Card, workspace_offset: usize) -> (MapCode, Self) {
        let map = ready_for_tiles(map);
        let code = MapCode::new(&map, when);
        let member = Member {
            geometry: Geometry::new(&map, &code, card),
            map,
            workspace_offset,
        };
        (code, member)
    }

    /// A word that is to be an address holds its offset, and `lacks` is told where it is.
    pub fn bytes(&self, code: &MapCode, mut lacks: impl FnMut(usize, Operand)) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(code.member_bytes());
        let mut word = |word: isize, base: Option<Operand>| {
            base.into_iter().for_each(|base| lacks(bytes.len(), base));
            bytes.extend((word as i64).to_ne_bytes());
        };
        let mut numbers = Vec::from_iter(self.geometry.numbers());
        word(self.workspace_offset as isize, Some(Operand::Workspace));
        for (instruction, step) in self.map.code.iter().zip(&code.steps) {
            if let Op::Checked { bound, tag } = instruction.op {
                word(bound as isize, None);
                word(tag as isize, None);
            }
            let (Some(access), Some(reach)) = (&instruction.access, step.reach) else {
                continue;
            };
            let bytes_in = access.offset * step.dtype.size() as isize;
            match instruction.op {
                Op::Load(input) => word(bytes_in, Some(Operand::Input(input))),
                Op::Store(output) => word(bytes_in, Some(Operand::Output(output))),
                Op::Inside => {}
                _ => word(access.offset, None),
            }
            if reach.has_index {
                word(access.index_stride, None);
            }
            if reach.has_strides {
                numbers.extend(
                    access.strides[..code.rank]
                        .iter()
                        .map(|stride| *stride as i64),
                );
            }
            let ranges = access.valid.iter().flatten();
            numbers.extend(ranges.flat_map(|range| [range.start as i64, range.end as i64]));
        }
        for number in numbers {
            match code.is_wide {
                true => bytes.extend(number.to_ne_bytes()),
                false => bytes.extend((number as u32).to_ne_bytes()),
            }
        }
        bytes.resize(code.member_bytes(), 0);
        bytes
    }
}
