//! Saying why a device's memory is high or climbing.

use std::{fmt, sync::Once};

use rustc_hash::FxHashMap;

use super::{Cause, Diagnosis, Finding, notices};
use crate::{
    device::Device,
    error::{has_logger, warn},
    memory::{Allocator, Bytes, Footprint, Growth, MemoryKind, Resident, Swell},
};

const MIB: usize = 1 << 20;

/// The growth that earns a warning. Stderr cannot be filtered, so it is spared a list of predictions.
const LOGGED_GROWTH: usize = 64 << 10;
const PRINTED_GROWTH: usize = 16 * MIB;

/// By this step the libraries have loaded what the loop needs.
const WARM_STEP: usize = 16;

fn kept_tensors(allocator: &Allocator) -> Vec<Finding> {
    let growing = allocator.history.growing();
    let rate: usize = growing.iter().map(|growth| growth.bytes_per_step).sum();
    let finding = |Growth {
                       site,
                       bytes,
                       blocks,
                       bytes_per_step,
                   }| {
        let steps = allocator
            .ceiling()
            .saturating_sub(allocator.history.need(allocator.by_kind()))
            / rate;
        let example = allocator
            .blocks()
            .values()
            .find(|holding| holding.location() == site);
        let origin = example
            .and_then(|holding| holding.origin())
            .map(|origin| format!(" (made at {origin})"));
        let sentence = format!(
            "The program keeps tensors from {site}{}: {} a step, {} in {blocks} so far, and memory will \
             be full in {steps} steps; keep numbers (`item`, `to_vec`, `Mean`) instead, or drop them, \
             unless they fill a buffer of bounded size.",
            origin.unwrap_or_default(),
            Exact(bytes_per_step),
            Bytes(bytes),
        );
        Finding {
            bytes_per_step: Some(bytes_per_step),
            steps_until_full: Some(steps),
            ..Finding::new(Cause::KeptTensors, bytes, Some(site), sentence)
        }
    };
    growing.into_iter().map(finding).collect()
}

/// A size in bytes, and in a larger unit if it has one.
struct Exact(usize);

impl fmt::Display for Exact {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.0 {
            ..1024 => write!(f, "{} bytes", self.0),
            _ => write!(f, "{} bytes ({})", self.0, Bytes(self.0)),
        }
    }
}

fn values(program: &Footprint) -> impl Iterator<Item = &Resident> {
    program
        .residents
        .iter()
        .filter(|resident| resident.kind == MemoryKind::Activations)
}

/// The first value of `large` that is larger than any that its line makes in `small`, and that one.
fn first_larger<'a>(
    small: &'a Footprint,
    large: &'a Footprint,
) -> Option<(&'a Resident, &'a Resident)> {
    let mut largest = FxHashMap::default();
    for value in values(small) {
        let known = largest.entry((value.site, value.op)).or_insert(value);
        if value.meta.bytes() > known.meta.bytes() {
            *known = value;
        }
    }
    let pairs =
        values(large).filter_map(|value| Some((value, *largest.get(&(value.site, value.op))?)));
    pairs
        .into_iter()
        .find(|(value, before)| value.meta.bytes() > before.meta.bytes())
}

fn longer_batch(allocator: &Allocator) -> Option<Finding> {
    let finding = |Swell { step, small, large }: &Swell| {
        let more = large.live - small.live;
        if more < small.live / 10 || more < allocator.history.largest.as_ref()?.1.bytes() / 20 {
            return None;
        }
        let counts = [large, small].map(|program| values(program).count());
        let (site, evidence) = match first_larger(small, large) {
            Some((value, before)) => (
                Some(value.site),
                format!(
                    "a value at {} had shape {:?} in place of {:?}",
                    value.site, value.meta.shape, before.meta.shape
                ),
            ),
            None if counts[0] > counts[1] + counts[1] / 10 => (
                None,
                format!("it made {} values in place of {}", counts[0], counts[1]),
            ),
            None => return None,
        };
        let sentence = format!(
            "A longer batch raised the peak: step {step} needed {} where the first of its kind needed {}, since {evidence}; \
             memory rises no further unless batches do, and `Device::plan` tells the worst beforehand.",
            Bytes(large.live),
            Bytes(small.live),
        );
        Some(Finding::new(Cause::LongerBatch, more, site, sentence))
    };
    allocator
        .history
        .swells(allocator.by_kind())
        .filter_map(finding)
        .max_by_key(|finding| finding.bytes)
}

fn cache(allocator: &Allocator) -> Option<Finding> {
    let reserved = allocator.statistics().reserved;
    let unused = reserved.saturating_sub(allocator.history.need(allocator.by_kind()));
    (unused >= (reserved / 3).max(MIB).max(4 * allocator.page())).then(|| {
        let sentence = format!(
            "{} of the {} reserved is cached but unused; it is reused or given back before anything fails, \
             and `Device::empty_cache` gives it back now.",
            Bytes(unused),
            Bytes(reserved),
        );
        Finding::new(Cause::Cache, unused, None, sentence)
    })
}

fn workspace(allocator: &Allocator) -> Option<Finding> {
    let (_, peak) = allocator.history.largest.as_ref()?;
    let bytes = peak.by_kind[MemoryKind::Workspace as usize];
    let least = (peak.bytes() / 2).min((peak.bytes() / 10).max(256 * MIB));
    let scratch = peak
        .program
        .as_ref()?
        .at_peak()
        .filter(|resident| resident.kind == MemoryKind::Workspace);
    let user = scratch.max_by_key(|resident| resident.bytes)?;
    (bytes >= least.max(MIB).max(8 * allocator.page())).then(|| {
        let sentence = format!(
            "{} of the {} peak is library workspace, for {} at {}; it lasts for that op alone, and changes only with its shapes.",
            Bytes(bytes),
            Bytes(peak.bytes()),
            user.op,
            user.site,
        );
        Finding::new(Cause::Workspace, bytes, Some(user.site), sentence)
    })
}

fn outlay(allocator: &Allocator) -> Option<Finding> {
    /// It speaks of a step no older than this, and of no slighter slowdown.
    const RECENT: usize = 16;
    const NOTABLE: f64 = 1.02;
    let (step, outlay) = allocator.history.last_outlay.as_ref()?;
    let (largest, slowdown) = (outlay.choices.first()?, outlay.slowdown());
    (step + RECENT >= allocator.history.steps && slowdown >= NOTABLE).then(|| {
        let sentence = format!(
            "To fit {} of {}, step {step} took about {slowdown:.2} times as long as it would with memory to spare; \
             above all, {} from {} is {}, and `Device::plan` lists the rest.",
            if allocator.limit.is_some() { "the limit" } else { "the device's memory" },
            Bytes(allocator.ceiling()),
            Bytes(largest.bytes),
            largest.location,
            largest.saving,
        );
        Finding::new(Cause::ShortOfMemory, largest.bytes, Some(largest.location), sentence)
    })
}

fn note_build() {
    static NOTED: Once = Once::new();
    if !stepscope_kernels::IS_OPTIMISED {
        let sentence = "stepscope was built without optimisation, which makes it dozens of times slower; run with \
             `--release`, or put `opt-level = 3` under `[profile.dev.package.\"*\"]` in Cargo.toml.";
        NOTED.call_once(|| notices::notice(Cause::Unoptimised, None, sentence.to_owned(), || true));
    }
}

impl Device {
    /// What is wrong with this process's training, such as a layer that never learns, and why memory
    /// is high or climbing here. It is empty for a healthy loop.
    pub fn diagnose(&self) -> Diagnosis {
        let mut findings = notices::standing();
        if let Some(open) = self.if_open() {
            let shortcomings = open.runners.first().queue.shortcomings();
            let finding = |sentence| Finding::new(Cause::MissingLibrary, 0, None, sentence);
            findings.extend(shortcomings.into_iter().map(finding));
            let allocator = open.pool.allocator();
            findings.extend(kept_tensors(&allocator));
            findings.extend(longer_batch(&allocator));
            findings.extend(cache(&allocator));
            findings.extend(workspace(&allocator));
            findings.extend(outlay(&allocator));
            findings.extend(self.libraries(&allocator));
        }
        Diagnosis(findings)
    }

    /// What a GPU holds beyond this allocator: contexts, libraries and other processes.
    fn outside(&self, allocator: &Allocator) -> Option<usize> {
        let (free, total) = self.card_memory()?;
        Some((total - free).saturating_sub(allocator.statistics().reserved))
    }

    fn libraries(&self, allocator: &Allocator) -> Option<Finding> {
        let (before, now) = (allocator.history.outside?, self.outside(allocator)?);
        (now >= before + 512 * MIB).then(|| {
            let sentence = format!(
                "Library workspaces or other processes hold {} of the card, up from {} at step {WARM_STEP}; \
                 `nvidia-smi` tells which, and `Device::close` gives back the libraries' share.",
                Bytes(now),
                Bytes(before),
            );
            Finding::new(Cause::Workspace, now - before, None, sentence)
        })
    }

    /// Notes a step's end in the history, and warns if tensors have begun to pile up.
    pub(crate) fn observe_step(&self) {
        note_build();
        let Some(open) = self.if_open() else { return };
        let mut allocator = open.pool.allocator();
        let warning = allocator
            .end_step(if has_logger() {
                LOGGED_GROWTH
            } else {
                PRINTED_GROWTH
            })
            .then(|| Diagnosis(kept_tensors(&allocator)));
        if allocator.history.steps == WARM_STEP {
            allocator.history.outside = self.outside(&allocator);
        }
        drop(allocator);
        if let Some(warning) = warning {
            warn(format_args!("memory on {self} is growing. {warning}"));
        }
        // What a GPU's steps produce is often kept on the host.
        if self.is_cuda() {
            Device::cpu().observe_step();
        }
    }
}
