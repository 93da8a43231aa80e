//! `STEPSCOPE_PROFILE=1`: every kernel's time, reported when the process exits.

use std::{
    collections::{HashMap, VecDeque},
    fmt::Write,
    hash::Hash,
    sync::{Arc, LazyLock},
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use super::{
    Call,
    trace::{self, Event},
};
use crate::{
    error::Site,
    kernel::{Kernel, Map, Matmul, Side},
    memory::Place,
    sorting::Sorting,
};

/// The trace keeps this many of the latest kernels.
const MAX_EVENTS: usize = 100_000;

/// Kernels of further sizes count under their bare name.
const MAX_VARIANTS: usize = 4096;

const ROWS_SHOWN: usize = 25;

static PROFILE: LazyLock<Mutex<Profile>> = LazyLock::new(|| {
    unsafe extern "C" {
        fn atexit(callback: extern "C" fn()) -> i32;
    }
    // SAFETY: this is C's declaration, and the callback lives as long as the process.
    unsafe { atexit(report) };
    Mutex::default()
});

#[derive(Default)]
struct Profile {
    origin: Option<Instant>,
    by_name: HashMap<&'static str, Tally>,
    by_variant: HashMap<Arc<str>, Tally>,
    by_line: HashMap<(&'static str, u32), Tally>,
    events: VecDeque<Event>,
}

#[derive(Clone, Copy, Default)]
struct Tally {
    calls: u64,
    time: Duration,
}

/// Counts calls that have just finished, one after another.
pub(super) fn record<'a>(place: Place, timed: impl Iterator<Item = (&'a Call, Site, Duration)>) {
    let (now, timed) = (Instant::now(), Vec::from_iter(timed));
    let mut profile = PROFILE.lock();
    let total: Duration = timed.iter().map(|(.., time)| *time).sum();
    let began = now.checked_sub(total).unwrap_or(now);
    let mut start = began.saturating_duration_since(*profile.origin.get_or_insert(began));
    for (call, site, time) in timed {
        profile.add(call, place, site, start, time);
        start += time;
    }
}

fn count<K: Hash + Eq>(table: &mut HashMap<K, Tally>, key: K, time: Duration) {
    let tally = table.entry(key).or_default();
    tally.calls += 1;
    tally.time += time;
}

/// The kernel's name with what decides its cost.
fn variant(call: &Call) -> String {
    let name = call.kernel.name();
    let largest = call.inputs.iter().chain(&call.outputs).rev();
    let largest = largest.max_by_key(|arg| arg.shape.numel());
    match (&call.kernel, largest) {
        (Kernel::Matmul(product), _) => {
            let Matmul { batch, m, n, k, .. } = **product;
            let mark = |on, text| if on { text } else { "" };
            format!(
                "{name} {} {batch} x [{m}, {k}]{} [{k}, {n}]{}{}{}",
                call.inputs[0].dtype,
                mark(product.a.transposed, "T"),
                mark(product.b.transposed, "T"),
                mark(product.bias, " + bias"),
                mark(product.addend, " + addend"),
            )
        }
        (Kernel::Convolution(spec), _) => {
            let [x, w] = [Side::X, Side::W].map(|side| spec.sizes(side));
            let (dtype, strides) = (call.inputs[0].dtype, spec.sweeps.map(|sweep| sweep.stride));
            format!("{name} {dtype} {x:?} with {w:?}, by {strides:?}")
        }
        (Kernel::Fused(fused), Some(arg)) => {
            let (reads, writes, dtype) = (fused.inputs.len(), fused.outputs, arg.dtype);
            let (count, Map { domain, code }) = (fused.maps.len(), &fused.maps[0]);
            let over = match domain.reduces() {
                true => format!(" over {:?}", domain.reduced),
                false => String::new(),
            };
            let (sizes, steps) = (&domain.sizes, code.len());
            format!(
                "{name} {dtype} {count} x {sizes:?}{over}: {reads} in, {steps} ops, {writes} out"
            )
        }
        (_, Some(arg)) => format!("{name} {} {:?}", arg.dtype, arg.shape),
        (_, None) => name.to_owned(),
    }
}

fn table<K>(title: &str, tallies: &HashMap<K, Tally>, label: impl Fn(&K) -> String) -> String {
    let mut rows = Vec::from_iter(tallies);
    rows.order_by(|(_, tally)| std::cmp::Reverse(tally.time));
    let total: Duration = rows.iter().map(|(_, tally)| tally.time).sum();
    let mut text = format!("\n  total ms   share     calls   mean µs  {title}\n");
    for (key, Tally { calls, time }) in rows.into_iter().take(ROWS_SHOWN) {
        let (ms, share) = (time.as_secs_f64() * 1e3, time.div_duration_f64(total) * 1e2);
        let (mean, label) = (ms * 1e3 / *calls as f64, label(key));
        _ = writeln!(text, "{ms:10.2} {share:6.1}% {calls:9} {mean:9.1}  {label}");
    }
    text
}

impl Profile {
    fn add(&mut self, call: &Call, place: Place, site: Site, start: Duration, time: Duration) {
        let mut variant = Arc::from(variant(call));
        match self.by_variant.get_key_value(&variant) {
            Some((known, _)) => variant = known.clone(),
            None if self.by_variant.len() >= MAX_VARIANTS => variant = call.kernel.name().into(),
            None => {}
        }
        count(&mut self.by_name, call.kernel.name(), time);
        count(&mut self.by_variant, variant.clone(), time);
        count(&mut self.by_line, (site.file(), site.line()), time);
        if self.events.len() == MAX_EVENTS {
            self.events.pop_front();
        }
        self.events.push_back(Event {
            place,
            variant,
            site,
            start,
            time,
        });
    }
}

extern "C" fn report() {
    use std::io::Write;
    // Another thread may be stopped inside `record` for good.
    let Some(profile) = PROFILE.try_lock_for(Duration::from_secs(1)) else {
        return;
    };
    let path = trace::path();
    let saved = match trace::save(&path, profile.events.iter()) {
        Ok(()) => format!("Open {} at ui.perfetto.dev.", path.display()),
        Err(error) => format!("The trace was not saved as {}: {error}", path.display()),
    };
    _ = writeln!(
        std::io::stderr(),
        "{}{}{}\n{saved}",
        table("kernel", &profile.by_name, ToString::to_string),
        table("kernel and size", &profile.by_variant, ToString::to_string),
        table("line", &profile.by_line, |(file, line)| format!(
            "{file}:{line}"
        )),
    );
}
