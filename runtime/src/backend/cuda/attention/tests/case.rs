//! Attention problems in each layout, and their data.

use std::sync::Arc;

use half::bf16;

use crate::{
    backend::{Arg, Call, cuda::tests::value::Value},
    dtype::DType,
    kernel::{Attention, Bias, HeadLayout, Kernel, Real, Role},
    shape::{Meta, Shape},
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
    pub window: Option<usize>,
    pub padded: bool,
    pub documents: bool,
    pub soft_cap: f64,
    /// One for each head, which the batch shares.
    pub biased: bool,
    pub tf32: bool,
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
            window: None,
            padded: false,
            documents: false,
            soft_cap: 0.0,
            biased: false,
            tf32: false,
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
        let scores = Shape::new(&[self.batch, self.heads, self.queries, self.keys]);
        let attention = Attention {
            batch: self.batch,
            heads: self.heads,
            kv_heads: self.kv_heads,
            queries: self.queries,
            keys: self.keys,
            head_size: self.head_size,
            scale: Real::new(self.scale),
            causal: self.causal,
            window: self.window,
            padded: self.padded,
            documents: self.documents,
            starts: false,
            soft_cap: Real::new(self.soft_cap),
            bias: self
                .biased
                .then(|| Bias::stored(self.bias(), scores).into()),
            tf32: self.tf32,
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

    fn bias(&self) -> Meta {
        Meta::new(
            &[self.heads, self.queries, self.keys],
            self.dtype.accumulator(),
        )
    }

    pub fn spans_call(&self) -> Option<Call> {
        let spans = self.attention().0.spans()?;
        let masks = [(self.padded, DType::Bool), (self.documents, DType::I64)].into_iter();
        let masks = masks.filter(|(is_there, _)| *is_there);
        let masks = masks.map(|(_, dtype)| arg(dtype, self.batch * self.keys));
        let result = arg(DType::I32, 3 * spans.count());
        Some(call(
            Kernel::AttentionSpans(spans),
            masks.collect(),
            vec![result],
        ))
    }

    /// The forward call and the backward ones, with no addresses yet.
    pub fn calls(&self) -> Vec<Call> {
        let ((attention, counts), wide) = (self.attention(), self.dtype.accumulator());
        let sources: Vec<_> = counts.iter().map(|&count| arg(self.dtype, count)).collect();
        let mut inputs = sources.clone();
        inputs.extend(
            self.spans_call()
                .into_iter()
                .flat_map(|call| [call.inputs, call.outputs].concat()),
        );
        inputs.extend(attention.drops().then(|| arg(DType::I64, 1)));
        inputs.extend(self.biased.then(|| arg(wide, self.bias().shape.numel())));
        let out = arg(
            self.dtype,
            self.batch * self.heads * self.queries * self.head_size,
        );
        let statistics = arg(wide, attention.statistics());
        let saved = [&inputs[..], &[out, statistics, out]].concat();
        let mut calls = vec![
            call(
                Kernel::Attention(attention.clone()),
                inputs,
                vec![out, statistics],
            ),
            call(
                Kernel::AttentionGrad(attention.clone()),
                saved.clone(),
                sources,
            ),
        ];
        if self.biased {
            let rows = self.queries / 128 * 64..self.queries;
            let result = arg(wide, self.batch * self.heads * rows.len() * self.keys);
            calls.push(call(
                Kernel::AttentionBiasGrad(attention, rows),
                saved,
                vec![result],
            ));
        }
        calls
    }

    /// All but the spans, which are left arbitrary.
    pub fn inputs(&self, forward: &Call) -> Vec<Value> {
        let mut inputs = Vec::from_iter(
            forward
                .inputs
                .iter()
                .zip(1..)
                .map(|(arg, seed)| self.fill(arg, seed)),
        );
        if let Some(at) = forward.kernel.input(Role::Documents) {
            // In turn they are long, short, and in several pieces.
            let id = |at: usize| [at / 90, at / 7, at / 20 % 3][at / self.keys % 3] as f64;
            let ids = Vec::from_iter((0..self.batch * self.keys).map(id));
            inputs[at] = Value::new(DType::I64, &[ids.len()], &ids);
        }
        if let Some(at) = forward.kernel.input(Role::OfBias(0)) {
            inputs[at] = inputs[at].with(3, 5, f64::NEG_INFINITY);
        }
        inputs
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
                DType::I32 => bytes.extend([0; 4]),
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
