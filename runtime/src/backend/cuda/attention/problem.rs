//! A call as the kernels take it.

use bytemuck::{Pod, Zeroable};

use crate::{
    backend::{Arg, Call, cuda::commands::address},
    kernel::{Attention, HeadLayout, Kernel, Role},
};

/// Mirrors `Problem` in problem.cuh.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Problem {
    sources: [u64; 3],
    out: u64,
    source_grads: [u64; 3],
    dout: u64,
    statistics: [u64; 2],
    pub notes: u64,
    dbias: u64,
    /// The padding, the documents, their spans and the starts.
    masks: [u64; 4],
    random_key: u64,
    pub partials: u64,
    pub tickets: u64,
    pub signals: u64,
    strides: [[u64; 3]; 4],
    scale: f64,
    keep_scale: f64,
    soft_cap: f64,
    pub batch: u32,
    pub heads: u32,
    pub kv_heads: u32,
    queries: u32,
    pub keys: u32,
    head_size: u32,
    query_step: u32,
    offset: u32,
    window: u32,
    shift: u32,
    pub first_query: u32,
    pub query_end: u32,
    drop_threshold: u32,
    pub section: u32,
}

impl Problem {
    pub fn new(attention: &Attention, call: &Call) -> Self {
        let Attention { queries, keys, .. } = *attention;
        let drop_threshold = attention.drop_threshold();
        let keeps_some = drop_threshold <= u16::MAX.into();
        let offset = attention.causal.map_or(keys, |offset| offset.min(keys));
        let mut problem = Problem {
            random_key: address(call.input(Role::RandomKey)),
            strides: layouts(attention).map(|layout| strides(layout).map(|stride| stride as u64)),
            scale: attention.scale.get(),
            keep_scale: if keeps_some {
                1.0 / (1.0 - attention.dropout.get())
            } else {
                0.0
            },
            soft_cap: attention.soft_cap.get(),
            batch: attention.batch as u32,
            heads: attention.heads as u32,
            kv_heads: attention.kv_heads as u32,
            queries: queries as u32,
            keys: keys as u32,
            head_size: attention.head_size as u32,
            query_step: 1,
            offset: offset as u32,
            window: attention.window.unwrap_or(usize::MAX).min(offset + queries) as u32,
            shift: keys.saturating_sub(queries) as u32,
            query_end: queries as u32,
            drop_threshold,
            ..Zeroable::zeroed()
        };
        let (out, statistics) = match &call.kernel {
            Kernel::AttentionKeep(_) => return problem,
            Kernel::Attention(_) => (call.outputs[0], call.outputs[1]),
            _ => (call[Role::Forward], call[Role::Statistics]),
        };
        let half = (attention.statistics() / 2 * statistics.dtype.size()) as u64;
        let rests = if attention.is_plain() {
            0
        } else {
            statistics.address + half
        };
        (problem.out, problem.statistics) = (out.address, [statistics.address, rests]);
        problem.sources = views(attention, &call.inputs);
        problem.masks = [Role::Padding, Role::Documents, Role::Spans, Role::Starts]
            .map(|role| address(call.input(role)));
        problem.dout = address(call.input(Role::Upstream));
        match &call.kernel {
            Kernel::AttentionGrad(_) => problem.source_grads = views(attention, &call.outputs),
            Kernel::AttentionBiasGrad(_, rows) => {
                problem.dbias = call.outputs[0].address;
                (problem.first_query, problem.query_end) = (rows.start as u32, rows.end as u32);
            }
            _ => {}
        }
        problem
    }

    /// For one query in each head: makes rows of the heads that share their keys, which are then
    /// read once.
    pub fn stack_heads(&mut self) {
        let group = self.heads / self.kv_heads;
        for view in [0, 3] {
            let [batch, head, _] = self.strides[view];
            self.strides[view] = [batch, head * u64::from(group), head];
        }
        (self.heads, self.queries, self.query_end, self.query_step) =
            (self.kv_heads, group, group, 0);
    }
}

fn layouts(attention: &Attention) -> [&HeadLayout; 4] {
    [&attention.q, &attention.k, &attention.v, &attention.out]
}

fn strides(layout: &HeadLayout) -> [usize; 3] {
    [layout.batch_stride, layout.head_stride, layout.row_stride]
}

/// Where the queries, keys and values start in `sources`.
fn views(attention: &Attention, sources: &[Arg]) -> [u64; 3] {
    [&attention.q, &attention.k, &attention.v].map(|layout| {
        let source = &sources[layout.source];
        source.address + (layout.offset * source.dtype.size()) as u64
    })
}

/// Whether every row starts and ends at a multiple of so many elements.
pub(super) fn rows_are_aligned(attention: &Attention, unit: usize) -> bool {
    let steps = |layout: &HeadLayout| strides(layout).into_iter().chain([layout.offset]);
    let mut all = (layouts(attention).into_iter().flat_map(steps)).chain([attention.head_size]);
    all.all(|elements| elements % unit == 0)
}

/// How many elements of a source the views reach.
pub(super) fn viewed_elements(attention: &Attention, source: usize) -> usize {
    let key_rows = attention.kv_heads * attention.keys;
    let views = [
        (&attention.q, attention.heads * attention.queries),
        (&attention.k, key_rows),
        (&attention.v, key_rows),
    ];
    let views = views
        .into_iter()
        .filter(|(layout, _)| layout.source == source);
    views
        .map(|(_, rows)| attention.batch * rows * attention.head_size)
        .sum()
}
