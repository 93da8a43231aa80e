//! A device's memory in the form of `torch.cuda.memory._snapshot()`.

use std::ops::Range;

use super::pickle::Pickle::{self, Dict, Int, List, Text};
use crate::{
    device::Device,
    error::Site,
    memory::{Allocator, Footprint, Place},
};

fn frames(site: Site, name: String) -> Pickle {
    List(vec![Dict(vec![
        ("filename", site.file().into()),
        ("line", Int(site.line().into())),
        ("name", Text(name)),
    ])])
}

fn block(range: Range<u64>, state: &str, frames: Pickle) -> Pickle {
    let size = || Int(range.end - range.start);
    Dict(vec![
        ("address", Int(range.start)),
        ("size", size()),
        ("requested_size", size()),
        ("state", state.into()),
        ("frames", frames),
    ])
}

/// A run of mapped pages, which its blocks must tile.
fn segment(allocator: &Allocator, ordinal: usize, run: Range<u64>) -> Pickle {
    let gap =
        |range: Range<u64>| (!range.is_empty()).then(|| block(range, "inactive", List(Vec::new())));
    let (mut blocks, mut next, mut allocated) = (Vec::new(), run.start, 0);
    for (&address, holding) in allocator.blocks().range(run.clone()) {
        blocks.extend(gap(next..address));
        next = address + holding.bytes as u64;
        allocated += holding.bytes;
        let name = holding.name().map_or_else(
            || holding.kind.to_string(),
            |name| format!("{name} ({})", holding.kind),
        );
        blocks.push(block(
            address..next,
            "active_allocated",
            frames(holding.location(), name),
        ));
    }
    blocks.extend(gap(next..run.end));
    Dict(vec![
        ("device", ordinal.into()),
        ("address", Int(run.start)),
        ("total_size", Int(run.end - run.start)),
        ("stream", Int(0)),
        ("segment_type", "large".into()),
        ("segment_pool_id", List(vec![Int(0), Int(0)])),
        ("allocated_size", allocated.into()),
        ("active_size", allocated.into()),
        ("requested_size", allocated.into()),
        ("frames", List(Vec::new())),
        ("blocks", List(blocks)),
    ])
}

fn event(action: &str, address: u64, bytes: usize, frames: Pickle) -> Pickle {
    Dict(vec![
        ("action", action.into()),
        ("addr", Int(address)),
        ("size", bytes.into()),
        ("stream", Int(0)),
        ("frames", frames),
    ])
}

/// The arrivals and departures of a program's values, in an arena that starts at `base`.
fn events(program: &Footprint, base: u64) -> impl Iterator<Item = Pickle> {
    let moves = program.residents.iter().flat_map(|value| {
        [
            (value.first, "alloc"),
            (value.last, "free_requested"),
            (value.last, "free_completed"),
        ]
        .map(|(time, action)| (time, action, value))
    });
    let mut moves = Vec::from_iter(moves);
    moves.sort_by_key(|(time, action, _)| (*time, *action != "alloc"));
    moves.into_iter().map(move |(_, action, value)| {
        let name = format!("{} {:?}", value.op, value.meta);
        event(
            action,
            base + value.offset as u64,
            value.bytes,
            frames(value.site, name),
        )
    })
}

fn trace(allocator: &Allocator, program: &Footprint) -> Vec<Pickle> {
    let (base, extent, runs) = (
        allocator.arena_base(),
        program.extent(),
        allocator.mapped_runs(),
    );
    let is_mapped = runs
        .iter()
        .any(|run| run.start <= base && base + extent as u64 <= run.end);
    if extent == 0 || is_mapped && allocator.arena_occupied().is_empty() {
        return events(program, base).collect();
    }
    // The arena has shrunk or is in use, and each allocation must have room in some segment.
    let base = runs.last().map_or(base, |run| run.end.max(base));
    let edge = |action| [event(action, base, extent, List(Vec::new()))];
    edge("segment_alloc")
        .into_iter()
        .chain(events(program, base))
        .chain(edge("segment_free"))
        .collect()
}

pub(super) fn of(device: &Device) -> Pickle {
    let ordinal = match device.place() {
        Place::Cpu => 0,
        Place::Cuda(ordinal) => ordinal,
    };
    let mut segments = Vec::new();
    let mut traces = Vec::from_iter((0..=ordinal).map(|_| List(Vec::new())));
    if let Some(open) = device.if_open() {
        let allocator = open.pool.allocator();
        segments.extend(
            allocator
                .mapped_runs()
                .into_iter()
                .map(|run| segment(&allocator, ordinal, run)),
        );
        if let Some(program) = allocator
            .history
            .largest
            .as_ref()
            .and_then(|(_, peak)| peak.program.as_ref())
        {
            traces[ordinal] = List(trace(&allocator, program));
        }
    }
    Dict(vec![
        ("segments", List(segments)),
        ("device_traces", List(traces)),
    ])
}
