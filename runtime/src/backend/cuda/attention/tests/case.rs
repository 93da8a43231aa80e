//! Attention problems in each layout, and their data.

use std::sync::Arc;

use half::bf16;

use crate::{
    backend::{Arg, Call, cuda::tests::value::Value},
    dtype::DType,
    kernel::{Attention, HeadLayout, Kernel, Real},
    shape::Shape,
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Layout {
    /// Three sources, each `[batch, heads, rows, head_size]`.
    HeadsFirst,
    /// Each row holds all its heads, and shares a source with as many views as it can.
    Packed,
    /// As `Packed`, with this many unused elements before each view.
    Gapped(usize),
    /// As `HeadsFirst`, but the values and the output have each row's heads side by side, as after
    /// a rotary embedding of the queries and keys.
    Mixed,
}

#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub dtype: DType,
    pub batch: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub queries: usize,
    pub keys: usize,
    pub head_size: usize,
    pub scale: f64,
    pub causal: Option<usize>,
    pub padded: bool,
    pub dropout: f64,
    pub layout: Layout,
}

impl Case {
    pub fn new(dtype: DType, queries: usize, keys: usize, head_size: usize) -> Case {
        Case {
            dtype,
            batch: 4,
            heads: 2,
            kv_heads: 2,
            queries,
            keys,
            head_size,
            scale: 1.0 / (head_size.max(1) as f64).sqrt(),
            causal: None,
            padded: false,
            dropout: 0.0,
            layout: Layout::Packed,
        }
    }

    /// The attention, and the element count of each source.
    pub fn attention(&self) -> (Arc<Attention>, Vec<usize>) {
        let gap = match self.layout {
            Layout::Gapped(gap) => gap,
            _ => 0,
        };
        let (q, kv) = (self.heads, self.kv_heads);
        let sources: &[(usize, &[usize])] = match self.layout {
            Layout::HeadsFirst | Layout::Mixed => {
                &[(self.queries, &[q]), (self.keys, &[kv]), (self.keys, &[kv])]
            }
            _ if self.queries == self.keys => &[(self.queries, &[q, kv, kv])],
            _ => &[(self.queries, &[q]), (self.keys, &[kv, kv])],
        };
        let (mut views, mut counts) = (Vec::new(), Vec::new());
        for (source, &(rows, heads)) in sources.iter().enumerate() {
            let width: usize = heads.iter().map(|heads| gap + heads * self.head_size).sum();
            let mut offset = gap;
            for heads in heads {
                views.push(self.view(source, offset, rows, width));
                offset += gap + heads * self.head_size;
            }
            counts.push(self.batch * rows * width);
        }
        if self.layout == Layout::Mixed {
            for (view, rows) in views.iter_mut().zip([self.queries, self.keys]) {
                (view.head_stride, view.row_stride) = (rows * self.head_size, self.head_size);
            }
        }
        let attention = Attention {
            batch: self.batch,
            heads: self.heads,
            kv_heads: self.kv_heads,
            queries: self.queries,
            keys: self.keys,
            head_size: self.head_size,
            scale: Real::new(self.scale),
            causal: self.causal,
            padded: self.padded,
            dropout: Real::new(self.dropout),
            sources: sources.len(),
            q: views[0],
            k: views[1],
            v: views[2],
            out: self.view(0, 0, self.queries, self.heads * self.head_size),
        };
        (Arc::new(attention), counts)
    }

    fn view(&self, source: usize, offset: usize, rows: usize, width: usize) -> HeadLayout {
        let (head_stride, row_stride) = match self.layout {
            Layout::HeadsFirst => (rows * self.head_size, self.head_size),
            _ => (self.head_size, width),
        };
        HeadLayout {
            source,
            offset,
            batch_stride: rows * width,
            head_stride,
            row_stride,
        }
    }

    /// The forward and backward calls, with no addresses yet.
    pub fn calls(&self) -> [Call; 2] {
        let (attention, counts) = self.attention();
        let sources: Vec<_> = counts.iter().map(|&count| arg(self.dtype, count)).collect();
        let mut inputs = sources.clone();
        inputs.extend(
            self.padded
                .then(|| arg(DType::Bool, self.batch * self.keys)),
        );
        inputs.extend(attention.drops().then(|| arg(DType::I64, 1)));
        let rows = self.batch * self.heads * self.queries;
        let out = arg(self.dtype, rows * self.head_size);
        let log_sum_exp = arg(self.dtype.accumulator(), rows);
        let saved = [&inputs[..], &[out, log_sum_exp, out]].concat();
        [
            call(
                Kernel::Attention(attention.clone()),
                inputs,
                vec![out, log_sum_exp],
            ),
            call(Kernel::AttentionGrad(attention), saved, sources),
        ]
    }

    pub fn keep_call(&self) -> Call {
        let weights = arg(
            DType::Bool,
            self.batch * self.heads * self.queries * self.keys,
        );
        call(
            Kernel::AttentionKeep(self.attention().0),
            vec![arg(DType::I64, 1)],
            vec![weights],
        )
    }

    /// Contents for an argument, the same for the same seed.
    pub fn fill(&self, arg: &Arg, seed: u64) -> Value {
        let mut state = seed;
        let mut random = move || {
            state = state
                .wrapping_mul(6364136223846793005)
                .wrapping_add(1442695040888963407);
            (state >> 11) as f64 / (1u64 << 53) as f64
        };
        let mut bytes = Vec::new();
        for at in 0..arg.shape.numel() {
            let number = random() * 4.0 - 2.0;
            match arg.dtype {
                DType::Bf16 => bytes.extend(bf16::from_f64(number).to_ne_bytes()),
                DType::F32 => bytes.extend((number as f32).to_ne_bytes()),
                DType::Bool => bytes.push(self.is_padding(at, number > 0.5).into()),
                // For an i64, these bits are the random key.
                _ => bytes.extend(number.to_ne_bytes()),
            }
        }
        Value {
            dtype: arg.dtype,
            shape: arg.shape,
            bytes,
        }
    }

    /// Sequences are padded in turn at the end, at the start, at random and throughout.
    fn is_padding(&self, at: usize, by_chance: bool) -> bool {
        let key = at % self.keys;
        [key > self.keys / 3, key < self.keys / 2, by_chance, true][at / self.keys % 4]
    }
}

fn arg(dtype: DType, count: usize) -> Arg {
    Arg {
        address: 0,
        dtype,
        shape: Shape::new(&[count]),
    }
}

fn call(kernel: Kernel, inputs: Vec<Arg>, outputs: Vec<Arg>) -> Call {
    Call {
        kernel,
        inputs,
        outputs,
        workspace: 0,
        tag: 0,
    }
}
