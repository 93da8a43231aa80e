//! The graphs that cuDNN recognises as attention. It matches them operation by operation, so even a
//! multiplication by one has to stay.

use std::sync::Arc;

use crate::backend::cuda::cudnn::graph::{
    DataType, OpGraph, Operator,
    Pointwise::{self, Add, AtLeast, Div, Exp, Identity, Log, Mul, Select, Sub},
    Reduction, Storage, Tensor, TensorId,
};
use crate::kernel::{Attention, HeadLayout};
use crate::kernel::{Kernel, Role};

pub(super) fn forward(attention: &Attention) -> OpGraph {
    let mut graph = OpGraph::default();
    let [q, k, v] = sources(attention, input);
    let [q, k_transposed, v] = [q, k.transposed(), v].map(|tensor| graph.tensor(tensor));
    let scale = graph.constant(attention.scale.get() as f32);

    let scores = graph.apply(Operator::Matmul, &[q, k_transposed], per_weight(attention));
    let scores = graph.map(Mul, &[scores, scale]);
    let scores = mask(&mut graph, attention, scores);

    let row = per_query(attention);
    let peak = graph.apply(Operator::Reduce(Reduction::Max), &[scores], row);
    let shifted = graph.map(Sub, &[scores, peak]);
    let powers = graph.map(Exp, &[shifted]);
    let total = graph.apply(Operator::Reduce(Reduction::Sum), &[powers], row);
    let log_total = graph.map(Log, &[total]);
    graph.apply(pointwise(Add), &[peak, log_total], row.stored(output(1, 0)));
    let weights = per_weight(attention).typed(DataType::Bf16);
    let weights = graph.apply(pointwise(Div), &[powers, total], weights);

    let out = out(attention).stored(output(0, 0));
    graph.apply(Operator::Matmul, &[weights, v], out);
    graph
}

pub(super) fn backward(attention: &Attention) -> OpGraph {
    let mut graph = OpGraph::default();
    let kernel = Kernel::AttentionGrad(Arc::new(attention.clone()));
    let with_role = |role| input(kernel.input(role).expect("the gradient has it"), 0);
    let [q, k, v] = sources(attention, input);
    let [dq, dk, dv] = sources(attention, output);
    let [q, k_transposed, v_transposed, out, log_sum_exp, dout] = [
        q,
        k.transposed(),
        v.transposed(),
        out(attention).stored(with_role(Role::Forward)),
        per_query(attention).stored(with_role(Role::Statistics)),
        out(attention).stored(with_role(Role::Upstream)),
    ]
    .map(|tensor| graph.tensor(tensor));
    let scale = graph.constant(attention.scale.get() as f32);
    let keep_probability = graph.constant(1.0);

    let row = per_query(attention);
    let products = graph.map(Mul, &[dout, out]);
    let sums = graph.apply(Operator::Reduce(Reduction::Sum), &[products], row);
    let delta = graph.scratch(row.dims);
    let delta = graph.apply(pointwise(Mul), &[sums, keep_probability], delta);

    let square = per_weight(attention);
    let scores = graph.apply(Operator::Matmul, &[q, k_transposed], square);
    let scores = graph.map(Mul, &[scores, scale]);
    let scores = graph.map(Sub, &[scores, log_sum_exp]);
    let scores = mask(&mut graph, attention, scores);
    let weights = graph.map(Exp, &[scores]);
    sum_over_queries(&mut graph, weights, dout, dv);

    let grads = graph.apply(Operator::Matmul, &[dout, v_transposed], square);
    let grads = graph.map(Sub, &[grads, delta]);
    let grads = graph.map(Mul, &[grads, weights]);
    let grads = graph.map(Mul, &[grads, scale]);
    sum_over_queries(&mut graph, grads, q, dk);

    // cuDNN's own front end leaves this operand in the graph's intermediate type.
    let k = k.stored(Storage::Virtual).typed(DataType::F32);
    let k = graph.apply(Operator::Reshape, &[k_transposed], k);
    let dq_sums = graph.scratch(dq.dims);
    let dq_sums = graph.apply(Operator::Matmul, &[grads, k], dq_sums);
    graph.apply(pointwise(Identity), &[dq_sums], dq);
    graph
}

/// Writes `weightsᵀ · rows` to `result`, summed over each group of heads.
fn sum_over_queries(graph: &mut OpGraph, weights: TensorId, rows: TensorId, result: Tensor) {
    let operands = [graph.transpose(weights), rows];
    let mut dims = result.dims;
    dims[1] = graph.tensors[rows].dims[1];
    if dims == result.dims {
        graph.apply(Operator::Matmul, &operands, result);
    } else {
        let per_head = Tensor::dense(dims).typed(DataType::Bf16);
        let per_head = graph.apply(Operator::Matmul, &operands, per_head);
        graph.apply(Operator::Reduce(Reduction::Sum), &[per_head], result);
    }
}

fn mask(graph: &mut OpGraph, attention: &Attention, scores: TensorId) -> TensorId {
    if attention.causal.is_none() {
        return scores;
    }
    let square = per_weight(attention);
    let query_and_key = [2, 3].map(|axis| {
        graph.apply(
            Operator::Index(axis),
            &[scores],
            square.typed(DataType::I32),
        )
    });
    let seen = square.typed(DataType::Bool);
    let seen = graph.apply(pointwise(AtLeast), &query_and_key, seen);
    let hidden = graph.constant(f32::NEG_INFINITY);
    graph.map(Select, &[scores, hidden, seen])
}

fn pointwise(mode: Pointwise) -> Operator {
    Operator::Pointwise(mode)
}

fn input(index: usize, offset: usize) -> Storage {
    Storage::Input { index, offset }
}

fn output(index: usize, offset: usize) -> Storage {
    Storage::Output { index, offset }
}

/// The queries, keys and values, or their gradients.
fn sources(attention: &Attention, storage: fn(usize, usize) -> Storage) -> [Tensor; 3] {
    [
        (&attention.q, attention.heads, attention.queries),
        (&attention.k, attention.kv_heads, attention.keys),
        (&attention.v, attention.kv_heads, attention.keys),
    ]
    .map(|(layout, heads, rows)| {
        let storage = storage(layout.source, layout.offset * size_of::<half::bf16>());
        view(attention, layout, heads, rows).stored(storage)
    })
}

fn out(attention: &Attention) -> Tensor {
    view(
        attention,
        &attention.out,
        attention.heads,
        attention.queries,
    )
}

fn view(attention: &Attention, layout: &HeadLayout, heads: usize, rows: usize) -> Tensor {
    Tensor {
        dims: [attention.batch, heads, rows, attention.head_size].into(),
        strides: [
            layout.batch_stride,
            layout.head_stride,
            layout.row_stride,
            1,
        ]
        .into(),
        dtype: DataType::Bf16,
        storage: Storage::Virtual,
    }
}

fn per_query(attention: &Attention) -> Tensor {
    Tensor::dense([attention.batch, attention.heads, attention.queries, 1])
}

fn per_weight(attention: &Attention) -> Tensor {
    let Attention {
        batch,
        heads,
        queries,
        keys,
        ..
    } = *attention;
    Tensor::dense([batch, heads, queries, keys])
}
