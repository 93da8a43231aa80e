//! A device's memory in the form of `torch.cuda.memory._snapshot()`.

use std::ops::Range;

use serde::Serialize;

use crate::{
    device::Device,
    error::Site,
    memory::{Allocator, Footprint, Place},
    sorting::Sorting,
};

/// An address or a size. A large `u64` is pickled in nine bytes, which the viewer reads as a `BigInt`
/// and then cannot add to its other numbers.
type Bytes = i64;

#[derive(Serialize)]
pub(super) struct Snapshot {
    segments: Vec<Segment>,
    device_traces: Vec<Vec<Event>>,
}

#[derive(Serialize)]
struct Segment {
    device: usize,
    address: Bytes,
    total_size: Bytes,
    stream: u32,
    segment_type: &'static str,
    segment_pool_id: Vec<u32>,
    allocated_size: Bytes,
    active_size: Bytes,
    requested_size: Bytes,
    frames: Vec<Frame>,
    blocks: Vec<Block>,
}

#[derive(Serialize)]
struct Block {
    address: Bytes,
    size: Bytes,
    requested_size: Bytes,
    state: &'static str,
    frames: Vec<Frame>,
}

#[derive(Serialize)]
struct Event {
    action: &'static str,
    addr: Bytes,
    size: Bytes,
    stream: u32,
    frames: Vec<Frame>,
}

#[derive(Serialize)]
struct Frame {
    filename: &'static str,
    line: u32,
    name: String,
}

fn frames(site: Site, name: String) -> Vec<Frame> {
    vec![Frame {
        filename: site.file(),
        line: site.line(),
        name,
    }]
}

fn block(range: Range<u64>, state: &'static str, frames: Vec<Frame>) -> Block {
    let size = (range.end - range.start) as Bytes;
    Block {
        address: range.start as Bytes,
        size,
        requested_size: size,
        state,
        frames,
    }
}

/// A run of mapped pages, which its blocks must tile.
fn segment(allocator: &Allocator, ordinal: usize, run: Range<u64>) -> Segment {
    let gap = |range: Range<u64>| (!range.is_empty()).then(|| block(range, "inactive", Vec::new()));
    let (mut blocks, mut next, mut allocated) = (Vec::new(), run.start, 0);
    for (&address, holding) in allocator.blocks().range(run.clone()) {
        blocks.extend(gap(next..address));
        next = address + holding.bytes as u64;
        allocated += holding.bytes as Bytes;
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
    Segment {
        device: ordinal,
        address: run.start as Bytes,
        total_size: (run.end - run.start) as Bytes,
        stream: 0,
        segment_type: "large",
        segment_pool_id: vec![0, 0],
        allocated_size: allocated,
        active_size: allocated,
        requested_size: allocated,
        frames: Vec::new(),
        blocks,
    }
}

fn event(action: &'static str, address: u64, bytes: usize, frames: Vec<Frame>) -> Event {
    Event {
        action,
        addr: address as Bytes,
        size: bytes as Bytes,
        stream: 0,
        frames,
    }
}

/// The arrivals and departures of a program's values, in an arena that starts at `base`.
fn events(program: &Footprint, base: u64) -> impl Iterator<Item = Event> {
    let moves = program.residents.iter().flat_map(|value| {
        [
            (value.first, "alloc"),
            (value.last, "free_requested"),
            (value.last, "free_completed"),
        ]
        .map(|(time, action)| (time, action, value))
    });
    let mut moves = Vec::from_iter(moves);
    moves.order_by(|(time, action, _)| (*time, *action != "alloc"));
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

fn trace(allocator: &Allocator, program: &Footprint) -> Vec<Event> {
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
    let edge = |action| [event(action, base, extent, Vec::new())];
    edge("segment_alloc")
        .into_iter()
        .chain(events(program, base))
        .chain(edge("segment_free"))
        .collect()
}

pub(super) fn of(device: &Device) -> Snapshot {
    let ordinal = match device.place() {
        Place::Cpu => 0,
        Place::Cuda(ordinal) => ordinal,
    };
    let mut segments = Vec::new();
    let mut traces = Vec::from_iter((0..=ordinal).map(|_| Vec::new()));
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
            traces[ordinal] = trace(&allocator, program);
        }
    }
    Snapshot {
        segments,
        device_traces: traces,
    }
}
