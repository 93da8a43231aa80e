//! Launching maps. Those with the same code share launches, through a table.

mod geometry;

use std::{borrow::Cow, sync::Arc};

use self::geometry::Geometry;
use super::geometry::{THREADS, source, table};
use crate::{
    backend::{
        Call,
        cuda::{
            codegen::MapCode,
            commands::{Bytes, Commands, Grid},
            entry::{Entry, SourceFile},
            signals::TICKETS,
        },
    },
    kernel::{Fused, Map, Op, Sizes},
};

static SOURCE: SourceFile = source!("points.cuh", "scalar.cuh");

/// The parameters that every driver allows, and what a launch takes of them besides its table.
const FEW_PARAMETER_BYTES: usize = 4096;
const OTHER_PARAMETER_BYTES: usize = 64;

struct Member<'a> {
    map: Cow<'a, Map>,
    geometry: Geometry,
    workspace: u64,
}

pub(super) fn plan(plan: &mut Commands, fused: &Fused, call: &Call) {
    let mut kinds = Vec::<(MapCode, Vec<Member>)>::new();
    for map in fused.maps.iter().filter(|map| map.domain.numel() > 0) {
        let map = ready_for_tiles(map);
        let code = MapCode::new(&map, fused.when);
        let geometry = Geometry::new(&map, &code, &plan.card);
        let member = Member {
            workspace: plan.scratch(geometry.workspace_bytes),
            map,
            geometry,
        };
        match kinds.iter_mut().find(|(known, _)| *known == code) {
            Some((_, members)) => members.push(member),
            None => kinds.push((code, vec![member])),
        }
    }
    for (mut code, mut members) in kinds {
        let room =
            |bytes: usize| (bytes - OTHER_PARAMETER_BYTES) / (code.member_bytes() + 4) / 2 * 2;
        code.capacity = match members.len() {
            1 => 1,
            count if count <= room(FEW_PARAMETER_BYTES) => room(FEW_PARAMETER_BYTES),
            _ => room(plan.card.parameter_bytes).max(1),
        };
        let code = Arc::new(code);
        for pass in 0..code.stages.passes.len().max(1) {
            launch_pass(plan, &code, &mut members, pass, call);
            members.retain(|member| member.geometry.splits > 1);
        }
    }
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

fn launch_pass(
    plan: &mut Commands,
    code: &Arc<MapCode>,
    mut members: &mut [Member],
    pass: usize,
    call: &Call,
) {
    while !members.is_empty() {
        let (mut tickets, mut count) = (0, 0);
        for Member { geometry, .. } in members.iter_mut().take(code.capacity) {
            if count > 0 && tickets + geometry.tickets() > TICKETS {
                break;
            }
            geometry.first_ticket = tickets;
            (tickets, count) = (tickets + geometry.tickets(), count + 1);
        }
        let own;
        (own, members) = members.split_at_mut(count);
        let mut entries = own
            .iter()
            .map(|member| (member.bytes(code, call), member.geometry.blocks));
        let (table, blocks) = match code.capacity {
            1 => entries
                .next()
                .map(|(bytes, blocks)| (Bytes(bytes), blocks))
                .expect("there is one"),
            capacity => table(entries, capacity),
        };
        launch!(plan, Entry::generated(&SOURCE, code.clone()), Grid::new(blocks, THREADS);
            table, plan.signals, plan.tickets, pass as u32);
    }
}

impl Member<'_> {
    fn bytes(&self, code: &MapCode, call: &Call) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(code.member_bytes());
        let mut word = |word: u64| bytes.extend(word.to_ne_bytes());
        let mut numbers = Vec::from_iter(self.geometry.numbers());
        word(self.workspace);
        for (instruction, step) in self.map.code.iter().zip(&code.steps) {
            if let Op::Checked { bound, tag } = instruction.op {
                word(bound as u64);
                word(tag.into());
            }
            let (Some(access), Some(reach)) = (&instruction.access, step.reach) else {
                continue;
            };
            let element = |address: u64| {
                address.wrapping_add_signed((access.offset * step.dtype.size() as isize) as i64)
            };
            match instruction.op {
                Op::Load(input) => word(element(call.inputs[input as usize].address)),
                Op::Store(output) => word(element(call.outputs[output as usize].address)),
                Op::Inside => {}
                _ => word(access.offset as u64),
            }
            if reach.has_index {
                word(access.index_stride as u64);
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
