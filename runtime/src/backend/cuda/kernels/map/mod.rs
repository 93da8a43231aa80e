//! Launching maps. Those with the same code share launches, through a table.

mod geometry;
mod member;

use std::sync::Arc;

use self::member::{Member, Operand};
use super::geometry::{THREADS, source, table, table_entry_start};
use crate::{
    backend::{
        Call,
        cuda::{
            card::Card,
            codegen::MapCode,
            commands::{Bytes, Commands, Grid},
            entry::{Entry, SourceFile},
            signals::TICKETS,
        },
    },
    kernel::Fused,
};

static SOURCE: SourceFile = source!("scalar.cuh", "points.cuh");

/// What a launch takes of its parameters besides its table.
const OTHER_PARAMETER_BYTES: usize = 64;

/// All that a kernel's launches need but addresses.
struct Launches {
    card: Card,
    launches: Vec<Launch>,
    workspace_bytes: usize,
}

struct Launch {
    entry: Entry,
    blocks: usize,
    pass: u32,
    table: Vec<u8>,
    /// Where in the table each word is that an address is added to.
    addresses: Vec<(usize, Operand)>,
}

pub(super) fn plan(plan: &mut Commands, fused: &Fused, call: &Call) {
    with_launches(fused, &{ plan.card }, |all| {
        let workspace = plan.scratch(all.workspace_bytes);
        for launch in &all.launches {
            let mut table = launch.table.clone();
            for &(at, operand) in &launch.addresses {
                let address = match operand {
                    Operand::Input(input) => call.inputs[input as usize].address,
                    Operand::Output(output) => call.outputs[output as usize].address,
                    Operand::Workspace => workspace,
                };
                let word = table[at..].first_chunk_mut().expect("it is a word");
                *word = u64::from_ne_bytes(*word)
                    .wrapping_add(address)
                    .to_ne_bytes();
            }
            launch!(plan, launch.entry.clone(), Grid::new(launch.blocks, THREADS);
                Bytes(table), plan.signals, plan.tickets, launch.pass);
        }
    })
}

pub(super) fn workspace(card: &Card, fused: &Fused) -> usize {
    with_launches(fused, card, |all| all.workspace_bytes)
}

fn with_launches<T>(fused: &Fused, card: &Card, action: impl FnOnce(&Launches) -> T) -> T {
    match fused.prepared.for_cuda(|| Launches::new(fused, card)) {
        known if known.card == *card => action(known),
        _ => action(&Launches::new(fused, card)),
    }
}

impl Launches {
    fn new(fused: &Fused, card: &Card) -> Self {
        let mut all = Launches {
            card: *card,
            launches: Vec::new(),
            workspace_bytes: 0,
        };
        let mut kinds = Vec::<(MapCode, Vec<Member>)>::new();
        for map in fused.maps.iter().filter(|map| map.domain.numel() > 0) {
            let (code, member) = Member::new(map, fused.when, card, all.workspace_bytes);
            all.workspace_bytes += member.geometry.workspace_bytes.next_multiple_of(256);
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
                count if count <= room(Card::FEW_PARAMETER_BYTES) => {
                    room(Card::FEW_PARAMETER_BYTES)
                }
                _ => room(card.parameter_bytes).max(1),
            };
            let code = Arc::new(code);
            for pass in 0..code.stages.passes.len().max(1) {
                all.add_pass(&code, &mut members, pass as u32);
                members.retain(|member| member.geometry.splits > 1);
            }
        }
        all
    }

    fn add_pass(&mut self, code: &Arc<MapCode>, mut members: &mut [Member], pass: u32) {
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
            let mut addresses = Vec::new();
            let first = if code.capacity == 1 {
                0
            } else {
                table_entry_start(code.capacity)
            };
            let mut entries = own.iter().enumerate().map(|(place, member)| {
                let start = first + place * code.member_bytes();
                let bytes = member.bytes(code, |at, operand| addresses.push((start + at, operand)));
                (bytes, member.geometry.blocks)
            });
            let (table, blocks) = match code.capacity {
                1 => entries.next().expect("there is one"),
                capacity => table(entries, capacity),
            };
            self.launches.push(Launch {
                entry: Entry::generated(&SOURCE, code.clone()),
                blocks,
                pass,
                table,
                addresses,
            });
        }
    }
}
