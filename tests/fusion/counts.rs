//! How many kernels users' own layers take, forward and with their gradients.

use stepscope::prelude::*;

use crate::common::alone;

type Layer = for<'s> fn(&[Var<'s>]) -> Vec<Var<'s>>;

/// The gradients come from a product with each result, which costs one sum for nothing.
#[train_step(call)]
fn apply(layer: Layer, params: &[Param], upstream: Option<&[Tensor]>) -> Vec<Tensor> {
    let results = layer(&Vec::from_iter(
        params.iter().map(|param| step.param(param)),
    ));
    let Some(upstream) = upstream else {
        return results.iter().map(Var::detach).collect();
    };
    let terms = results
        .iter()
        .zip(upstream)
        .map(|(result, weights)| (result * weights).sum());
    let grads = terms.reduce(|a, b| a + b).unwrap().backward();
    let gradients = params.iter().filter_map(|param| grads.of(param));
    results
        .iter()
        .cloned()
        .chain(gradients)
        .map(|value| value.detach())
        .collect()
}

/// Forward alone, and forward and backward.
fn kernels(layer: Layer, shapes: &[&[usize]]) -> [usize; 2] {
    let _alone = alone();
    let params = Vec::from_iter(shapes.iter().map(|shape| Param::new(Tensor::randn(shape))));
    let upstream = Vec::from_iter(apply(layer, &params, None).iter().map(Tensor::randn_like));
    [None, Some(&upstream[..])].map(|upstream| {
        let plan = Device::cpu().plan(|| drop(apply(layer, &params, upstream)));
        plan.unwrap().kernels
    })
}

fn normalised<'s>(x: &Var<'s>, dims: &[usize]) -> Var<'s> {
    let centred = x - x.mean_dim(dims, true);
    &centred * (centred.sqr().mean_dim(dims, true) + 1e-5).rsqrt()
}

#[test]
fn a_batch_norm() {
    let layer: Layer = |v| vec![(normalised(&v[0], &[0, 2, 3]) * &v[1] + &v[2]).relu()];
    assert_eq!(
        kernels(layer, &[&[8, 6, 5, 5], &[6, 1, 1], &[6, 1, 1]]),
        [1, 2]
    );
    assert_eq!(
        kernels(layer, &[&[64, 32, 28, 28], &[32, 1, 1], &[32, 1, 1]]),
        [1, 2]
    );
}

#[test]
fn a_group_norm() {
    let layer: Layer = |v| {
        let groups = normalised(&v[0].reshape([8, 4, -1]), &[2]);
        vec![(groups.reshape(v[0].shape()) * &v[1] + &v[2]).silu()]
    };
    assert_eq!(
        kernels(layer, &[&[8, 12, 5, 5], &[12, 1, 1], &[12, 1, 1]]),
        [1, 3]
    );
}

#[test]
fn a_rotary_embedding() {
    let layer: Layer = |v| {
        let heads = v[0].reshape([2, 10, 3, 16]).transpose(1, 2);
        let (halves, cos, sin) = (heads.chunk(2, -1), v[1].stop_grad(), v[2].stop_grad());
        vec![&heads * cos + Var::cat(&[-&halves[1], halves[0].clone()], -1) * sin]
    };
    assert_eq!(
        kernels(layer, &[&[2, 10, 48], &[10, 16], &[10, 16]]),
        [1, 2]
    );
}

#[test]
fn an_lstm_cell() {
    let layer: Layer = |v| {
        let gates = (&v[0] + &v[1]).chunk(4, -1);
        let cell = gates[1].sigmoid() * &v[2] + gates[0].sigmoid() * gates[2].tanh();
        vec![gates[3].sigmoid() * cell.tanh(), cell]
    };
    assert_eq!(kernels(layer, &[&[6, 40], &[6, 40], &[6, 10]]), [1, 2]);
}

#[test]
fn a_swiglu() {
    let layer: Layer = |v| {
        let halves = v[0].chunk(2, -1);
        vec![halves[0].silu() * &halves[1]]
    };
    assert_eq!(kernels(layer, &[&[4, 6, 32]]), [1, 2]);
}

#[test]
fn a_log_softmax_loss() {
    let layer: Layer = |v| {
        let shifted = &v[0] - v[0].amax(-1, true).stop_grad();
        let logs = &shifted - shifted.exp().sum_dim(-1, true).ln();
        let targets = v[0].step().arange(12).unsqueeze(1);
        vec![-logs.gather(1, targets).mean()]
    };
    assert_eq!(kernels(layer, &[&[12, 50]]), [2, 3]);
}

#[test]
fn a_repeated_subexpression_is_computed_once() {
    let layer: Layer = |v| vec![v[0].matmul(&v[1]).tanh() * v[0].matmul(&v[1]).tanh()];
    assert_eq!(kernels(layer, &[&[4, 5], &[5, 6]])[0], 2);
}

#[test]
fn an_optimizer_of_the_users_own_takes_as_few_for_any_number_of_parameters() {
    #[train_step(call)]
    fn update(params: &[Param], moments: &[Buffer]) {
        for (param, moment) in params.iter().zip(moments) {
            let (weight, gradient) = (step.param(param).stop_grad(), step.buffer(moment).sin());
            let direction = step.buffer(moment) * 0.9 + gradient;
            step.assign(param, weight - &direction / direction.norm() * 0.1);
            step.assign(moment, direction);
        }
    }
    let _alone = alone();
    let [few, many] = [3, 60].map(|count| {
        let tensors = (2..2 + count).map(|rows| Tensor::randn([rows, 8]));
        let (params, moments): (Vec<_>, Vec<_>) = tensors
            .map(|x| (Param::new(x.exp()), Buffer::new(x)))
            .unzip();
        Device::cpu()
            .plan(|| update(&params, &moments))
            .unwrap()
            .kernels
    });
    assert_eq!(few, many);
}
