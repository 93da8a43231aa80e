//! A call as the kernels take it.

use bytemuck::{Pod, Zeroable};

use crate::{
    backend::{Arg, Call, cuda::commands::address},
    error::{Error, ErrorKind, Result},
    kernel::{Attention, HeadLayout, Role},
};

/// The kernels count rows in 32 bits, and add two such counts.
const MAX_SIZE: usize = (1 << 30) - 1024;

/// Mirrors `Problem` in problem.cuh.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Problem {
    sources: [u64; 3],
    out: u64,
    source_grads: [u64; 3],
    dout: u64,
    log_sum_exp: u64,
    delta: u64,
    padding: u64,
    random_key: u64,
    strides: [[u64; 3]; 4],
    scale: f64,
    keep_scale: f64,
    /// Batch, heads, key and value heads, queries, keys and head size.
    sizes: [u32; 6],
    offset: u32,
    drop_threshold: u32,
}

impl Problem {
    pub fn forward(attention: &Attention, call: &Call) -> Result<Self> {
        Ok(Problem {
            out: call.outputs[0].address,
            log_sum_exp: call.outputs[1].address,
            ..Self::reading(attention, call)?
        })
    }

    pub fn backward(attention: &Attention, call: &Call, delta: u64) -> Result<Self> {
        Ok(Problem {
            out: call[Role::Forward].address,
            log_sum_exp: call[Role::Statistics].address,
            dout: call[Role::Upstream].address,
            source_grads: views(attention, &call.outputs),
            delta,
            ..Self::reading(attention, call)?
        })
    }

    pub fn keep(attention: &Attention, call: &Call) -> Result<Self> {
        Ok(Problem {
            random_key: call.inputs[0].address,
            ..Self::geometry(attention)?
        })
    }

    fn reading(attention: &Attention, call: &Call) -> Result<Self> {
        Ok(Problem {
            sources: views(attention, &call.inputs),
            padding: address(call.input(Role::Padding)),
            random_key: address(call.input(Role::RandomKey)),
            ..Self::geometry(attention)?
        })
    }

    fn geometry(attention: &Attention) -> Result<Self> {
        let Attention {
            batch,
            heads,
            kv_heads,
            queries,
            keys,
            head_size,
            ..
        } = *attention;
        let sizes = [batch, heads, kv_heads, queries, keys, head_size];
        if let Some(size) = sizes.into_iter().find(|&size| size > MAX_SIZE) {
            let message = format!(
                "attention on a GPU takes no dimension above {MAX_SIZE}, but one here is {size}"
            );
            return Err(Error::new(ErrorKind::Usage, message));
        }
        let drop_threshold = attention.drop_threshold();
        let keeps_some = drop_threshold <= u16::MAX.into();
        Ok(Problem {
            strides: layouts(attention).map(|layout| strides(layout).map(|stride| stride as u64)),
            scale: attention.scale.get(),
            keep_scale: if keeps_some {
                1.0 / (1.0 - attention.dropout.get())
            } else {
                0.0
            },
            sizes: sizes.map(|size| size as u32),
            offset: attention.causal.map_or(keys, |offset| offset.min(keys)) as u32,
            drop_threshold,
            ..Zeroable::zeroed()
        })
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

/// Whether every row starts at a multiple of 16 bytes, if the elements are bf16.
pub(super) fn rows_are_aligned(attention: &Attention) -> bool {
    let steps = |layout: &HeadLayout| strides(layout).into_iter().chain([layout.offset]);
    layouts(attention)
        .into_iter()
        .flat_map(steps)
        .all(|elements| elements % 8 == 0)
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
