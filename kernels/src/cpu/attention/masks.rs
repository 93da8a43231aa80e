//! Which keys each query sees, and what turns a dot product into a score.

use std::ops::Range;

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::tiles::{KEYS, Lanes, QUERIES};
use crate::{
    cpu::{
        float::Float,
        map::{BadIndex, Evaluator, Plan},
        span::Span,
    },
    kernel::{self, Attention, Call, Role, Spans},
};

/// Each is `[batch, keys]`.
#[derive(Clone, Copy)]
struct Labels<'a> {
    padding: Option<&'a [u8]>,
    documents: Option<&'a [i64]>,
}

impl Labels<'_> {
    /// # Safety
    /// As for `Cpu::run`.
    unsafe fn new(call: &Call) -> Self {
        // SAFETY: nothing writes the inputs.
        unsafe {
            Labels {
                padding: call.input(Role::Padding).map(|arg| Span::whole(arg).all()),
                documents: call
                    .input(Role::Documents)
                    .map(|arg| Span::whole(arg).all()),
            }
        }
    }

    #[inline(always)]
    fn is_padding(&self, at: usize) -> bool {
        self.padding.is_some_and(|padding| padding[at] != 0)
    }

    #[inline(always)]
    fn document(&self, at: usize) -> i64 {
        self.documents.map_or(0, |ids| ids[at])
    }
}

pub(in crate::cpu) unsafe fn spans(spec: &Spans, call: &Call) {
    let out = Span::<kernel::Span>::of(&call.outputs[0], spec.count());
    // SAFETY: passed on from the caller.
    let (labels, out) = unsafe { (Labels::new(call), out.write(0, spec.count())) };
    let each = if spec.documents { spec.keys } else { 1 };
    for (batch, out) in out.chunks_exact_mut(each.max(1)).enumerate() {
        // By document: its positions, and how many of them are not padding.
        let (mut found, row) = (FxHashMap::default(), batch * spec.keys);
        for key in (0..spec.keys).filter(|key| spec.documents || !labels.is_padding(row + key)) {
            let (range, shown) = found
                .entry(labels.document(row + key))
                .or_insert((key..key, 0));
            range.end = key + 1;
            *shown += usize::from(!labels.is_padding(row + key));
        }
        for (key, out) in out.iter_mut().enumerate() {
            let (range, shown) = found
                .get(&labels.document(row + key))
                .cloned()
                .unwrap_or_default();
            *out = kernel::Span {
                first: range.start as i32,
                end: range.end as i32,
                has_holes: (shown < range.len()).into(),
            };
        }
    }
}

/// The extras that a call's inputs carry.
pub(super) struct Masks<'a> {
    pub spec: &'a Attention,
    labels: Labels<'a>,
    spans: Option<&'a [kernel::Span]>,
    starts: Option<&'a [i64]>,
    pub random_key: Option<u64>,
    /// With a call that has only its operands.
    bias: Option<(&'a Plan, Call)>,
    pub fault: Mutex<Option<BadIndex>>,
}

/// What one block of one head's queries sees.
pub(super) struct Sight<'a> {
    masks: &'a Masks<'a>,
    /// Counted through the whole batch.
    head: usize,
    queries: Range<usize>,
    /// Each query's first key, and one past its last.
    firsts: Lanes<i32>,
    ends: Lanes<i32>,
    /// The keys that any of them sees, and those within every one's range.
    any: Range<usize>,
    all: Range<usize>,
    /// If some keys in those ranges are hidden too: each query's document.
    documents: Option<Lanes<i64>>,
}

impl<'a> Masks<'a> {
    /// # Safety
    /// As for `Cpu::run`.
    pub unsafe fn new(spec: &'a Attention, call: &Call) -> Self {
        let bias = spec
            .bias
            .as_ref()
            .filter(|_| spec.scores().numel() > 0)
            .map(|bias| {
                let inputs = call.inputs[spec.bias_operands()].to_vec();
                let plan = bias.prepared.for_cpu(|| Plan::in_order(&bias.map, &[]));
                (
                    plan,
                    Call {
                        inputs,
                        ..call.clone()
                    },
                )
            });
        // SAFETY: these inputs have these sizes, and nothing writes them.
        unsafe {
            Masks {
                spec,
                labels: Labels::new(call),
                spans: (spec.spans())
                    .map(|spans| Span::of(&call[Role::Spans], spans.count()).all()),
                starts: (call.input(Role::Starts)).map(|starts| Span::whole(starts).all()),
                random_key: (call.input(Role::RandomKey)).map(|key| Span::of(key, 1).all()[0]),
                bias,
                fault: Mutex::new(None),
            }
        }
    }

    /// For one thread.
    pub fn bias(&self) -> Option<Evaluator<'_>> {
        let (plan, call) = self.bias.as_ref()?;
        // SAFETY: by the terms of `Masks::new`.
        Some(unsafe { Evaluator::new(plan, call, &self.fault) })
    }

    pub fn sight(&self, head: usize, queries: Range<usize>) -> Sight<'_> {
        let (spec, batch) = (self.spec, head / self.spec.heads);
        let (mut firsts, mut ends, mut documents) = ([0; QUERIES], [0; QUERIES], [0; QUERIES]);
        let (mut any, mut all, mut has_holes) = (spec.keys..0, 0..spec.keys, false);
        let last = spec.keys.saturating_sub(spec.queries);
        let start = (self.starts).map(|starts| (starts[batch] as usize).min(last));
        for (lane, query) in queries.clone().enumerate() {
            let end = (start.or(spec.causal))
                .map_or(spec.keys, |offset| offset.saturating_add(query + 1));
            let mut own =
                spec.window.map_or(0, |window| end.saturating_sub(window))..end.min(spec.keys);
            if let Some(spans) = self.spans {
                let at = match spec.documents {
                    true => batch * spec.keys + start.unwrap_or(last) + query,
                    false => batch,
                };
                own = own.start.max(spans[at].first as usize)..own.end.min(spans[at].end as usize);
                has_holes |= spans[at].has_holes != 0;
                documents[lane] = self.labels.document(at);
            }
            (firsts[lane], ends[lane]) = (own.start as i32, own.end as i32);
            all = all.start.max(own.start)..all.end.min(own.end);
            if !own.is_empty() {
                any = any.start.min(own.start)..any.end.max(own.end);
            }
        }
        let documents = has_holes.then_some(documents);
        Sight {
            masks: self,
            head,
            queries,
            firsts,
            ends,
            any,
            all,
            documents,
        }
    }
}

impl Sight<'_> {
    /// They start at multiples of 16, as dropout's tiles do.
    pub fn key_blocks(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        let Range { start, end } = self.any;
        let starts = (start / 16 * 16..end).step_by(KEYS);
        starts.map(move |start| start..end.min(start + KEYS))
    }

    /// Fills a tile with the bias, if there is one.
    pub fn load_bias<T: Float>(
        &self,
        bias: &mut Option<Evaluator>,
        keys: Range<usize>,
        tile: &mut [Lanes<T>],
    ) {
        let (Some(bias), spec) = (bias, self.masks.spec) else {
            return;
        };
        tile.fill([T::ZERO; QUERIES]);
        for (lane, query) in self.queries.clone().enumerate() {
            let row = (self.head * spec.queries + query) * spec.keys;
            // SAFETY: the bias is wide, and these are points of its domain.
            let terms = unsafe { bias.at::<T>(row + keys.start..row + keys.end) };
            (tile.iter_mut().zip(terms)).for_each(|(lanes, term)| lanes[lane] = *term);
        }
    }

    /// Turns dot products into scores, of which the hidden are minus infinity. `terms` comes from
    /// [`Sight::load_bias`], and is left with the slopes of the soft cap if there is one.
    #[inline(always)]
    pub fn score<T: Float>(
        &self,
        scores: &mut [Lanes<T>],
        keys: Range<usize>,
        terms: &mut [Lanes<T>],
    ) {
        let Masks { spec, labels, .. } = self.masks;
        let (scale, cap) = (T::of(spec.scale.get()), T::of(spec.soft_cap.get()));
        let row = self.head / spec.heads * spec.keys;
        for ((scores, terms), key) in scores.iter_mut().zip(terms).zip(keys) {
            let (mut own, bias) = (*scores, *terms);
            own.iter_mut().for_each(|score| *score *= scale);
            if cap > T::ZERO {
                for lane in 0..QUERIES {
                    let bent = (own[lane] / cap).tanh();
                    (own[lane], terms[lane]) = (bent * cap, T::ONE - bent * bent);
                }
            }
            if spec.bias.is_some() {
                for lane in 0..QUERIES {
                    let is_hidden = bias[lane] == -T::INFINITY;
                    own[lane] = if is_hidden {
                        bias[lane]
                    } else {
                        own[lane] + bias[lane]
                    };
                }
            }
            if !self.all.contains(&key) {
                for (lane, score) in own.iter_mut().enumerate() {
                    let is_seen =
                        (self.firsts[lane] <= key as i32) & ((key as i32) < self.ends[lane]);
                    *score = if is_seen { *score } else { -T::INFINITY };
                }
            }
            if let Some(documents) = &self.documents {
                let (is_shown, document) =
                    (!labels.is_padding(row + key), labels.document(row + key));
                for lane in 0..QUERIES {
                    let is_seen = is_shown & (documents[lane] == document);
                    own[lane] = if is_seen { own[lane] } else { -T::INFINITY };
                }
            }
            *scores = own;
        }
    }
}
