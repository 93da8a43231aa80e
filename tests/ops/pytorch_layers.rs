//! Layers and optimizers against PyTorch's, which must load our state under its own names.

use serde_json::{Map, Value, json};
use stepscope::prelude::*;

use crate::{
    cases::{joined, weights},
    common::alone,
    inputs::{given, indices},
    pytorch::{encode, judge},
};

fn encode_state(module: &impl Module) -> Value {
    Map::from_iter(
        module
            .state()
            .iter()
            .map(|(name, tensor)| (name.clone(), encode(tensor))),
    )
    .into()
}

/// Moves every weight off its start, where ones and zeros could hide a mistake.
fn disturb(module: &impl Module) {
    for (_, param) in module.named_params() {
        param.set(param.snapshot() + Tensor::randn(param.shape()) * 0.2);
    }
}

type Forward<M> = for<'s> fn(&M, &[Var<'s>]) -> Var<'s>;

/// One pass in training mode, and then one in eval mode.
#[train_step(call)]
fn record<M: Module>(layer: M, inputs: &[Tensor], forward: Forward<M>, mut record: Value) -> Value {
    disturb(&layer);
    record["state"] = encode_state(&layer);
    let params = Vec::from_iter(inputs.iter().map(Param::new));
    let run = || {
        forward(
            &layer,
            &Vec::from_iter(params.iter().map(|param| step.param(param))),
        )
    };
    let result = run();
    let grads = (&result * weights(result.shape(), 0)).sum().backward();
    let gradient = |param: &Param| json!(grads.of(param).map(|grad| encode(&grad.detach())));
    let named = layer
        .named_params()
        .into_iter()
        .map(|(name, param)| (name, gradient(&param)));
    record["param_gradients"] = Map::from_iter(named).into();
    record["gradients"] = params.iter().map(gradient).collect();
    record["inputs"] = inputs.iter().map(encode).collect();
    record["result"] = encode(&result.detach());
    record["weights"] = encode(&weights(result.shape(), 0));
    record["eval_result"] = encode(&step.with_training(false, run).detach());
    record["state_after"] = encode_state(&layer);
    record
}

/// `ours => "PyTorch's", [inputs..], |m, operands| call => "PyTorch's call";`, where a call that is
/// left out is `forward` of one input.
macro_rules! layers {
    ($($layer:expr => $module:literal, $sets:expr $(, |$m:ident, $($operand:ident),+| $call:expr => $expression:literal)?;)*) => {{
        let mut records = Vec::new();
        $(for inputs in $sets {
            records.push(layers!(@one $layer, $module, inputs $(, |$m, $($operand),+| $call => $expression)?));
        })*
        records
    }};
    (@one $layer:expr, $module:literal, $inputs:ident) => {
        layers!(@one $layer, $module, $inputs, |m, x| m.forward(x) => "m(x)")
    };
    (@one $layer:expr, $module:literal, $inputs:ident, |$m:ident, $($operand:ident),+| $call:expr => $expression:literal) => {
        record($layer, &$inputs, |$m, operands| {
            let [$($operand),+] = operands else { unreachable!() };
            $call
        }, json!({
            "name": format!("{} of {:?}", stringify!($layer), $inputs),
            "module": $module,
            "expression": $expression,
            "operands": [$(stringify!($operand)),+],
        }))
    };
}

fn randn(shape: &[usize]) -> Tensor {
    Tensor::randn(shape)
}

fn each(shapes: &[&[usize]]) -> Vec<[Tensor; 1]> {
    shapes.iter().map(|shape| [randn(shape)]).collect()
}

fn with_state<'s>((output, state): (Var<'s>, nn::LstmState<Var<'s>>)) -> Var<'s> {
    joined([output, state.hidden, state.cell])
}

#[test]
#[ignore = "needs PyTorch"]
fn layers_match() {
    let _alone = alone();
    let hidden = || given(&[false, false, true, false, false, false], &[2, 3]);
    let sequences = || each(&[&[2, 5, 6], &[1, 1, 6]]);
    let memory = || [[randn(&[2, 5, 6]), randn(&[2, 3, 6]), hidden()]];
    let records = layers! {
        nn::Linear::new(5, 3) => "nn.Linear(5, 3)", each(&[&[2, 7, 5], &[5], &[0, 5]]);
        nn::Linear::new(1, 1).without_bias() => "nn.Linear(1, 1, False)", each(&[&[1, 1]]);
        nn::Embedding::new(5, 3) => "nn.Embedding(5, 3)", [[indices(5, &[2, 7])], [indices(5, &[0])]];
        nn::Embedding::new(3, 2).padding_idx(1) => "nn.Embedding(3, 2, 1)", [[given(&[1_i64, 2, 0, 1], &[4])]];
        nn::Dropout::new(0) => "nn.Dropout(0)", each(&[&[3]]);
        nn::Gelu::new() => "nn.GELU()", each(&[&[7]]);
        nn::Gelu::tanh() => "nn.GELU('tanh')", each(&[&[7]]);
        nn::LayerNorm::new(7) => "nn.LayerNorm(7)", each(&[&[2, 3, 7], &[0, 7]]);
        nn::LayerNorm::new(3).without_bias().eps(0.1) => "nn.LayerNorm(3, 0.1, bias=False)", each(&[&[2, 3]]);
        nn::RmsNorm::new(7) => "nn.RMSNorm(7)", each(&[&[2, 3, 7], &[7]]);
        nn::GroupNorm::new(2, 6) => "nn.GroupNorm(2, 6)", each(&[&[2, 6, 3, 5], &[3, 6]]);
        nn::BatchNorm::new(3) => "nn.BatchNorm1d(3)", each(&[&[5, 3], &[1, 3, 7]]);
        nn::BatchNorm::new(3).without_affine() => "nn.BatchNorm1d(3, affine=False)", each(&[&[5, 3]]);
        nn::BatchNorm::new(3).momentum(0.3).eps(0.01) => "nn.BatchNorm2d(3, 0.01, 0.3)", each(&[&[2, 3, 5, 1]]);
        nn::Conv1d::new(3, 5, 3).dilation(2) => "nn.Conv1d(3, 5, 3, dilation=2)", each(&[&[2, 3, 9], &[3, 5], &[0, 3, 7]]);
        nn::Conv2d::new(4, 6, [3, 2]).groups(2).stride(2).padding(1)
            => "nn.Conv2d(4, 6, (3, 2), 2, 1, groups=2)", each(&[&[2, 4, 5, 7], &[4, 1, 1]]);
        nn::Conv2d::new(2, 3, 3).same_padding().padding_mode(Padding::Reflect).without_bias()
            => "nn.Conv2d(2, 3, 3, padding='same', padding_mode='reflect', bias=False)", each(&[&[2, 2, 4, 3]]);
        nn::Conv3d::new(2, 3, 2) => "nn.Conv3d(2, 3, 2)", each(&[&[2, 2, 3, 2, 4]]);
        nn::ConvTranspose1d::new(3, 2, 3).dilation(2) => "nn.ConvTranspose1d(3, 2, 3, dilation=2)", each(&[&[2, 3, 5], &[3, 1]]);
        nn::ConvTranspose2d::new(4, 6, 3).stride(2).padding(1).output_padding(1).groups(2)
            => "nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, 2)", each(&[&[2, 4, 3, 5]]);
        nn::ConvTranspose3d::new(2, 1, 2) => "nn.ConvTranspose3d(2, 1, 2)", each(&[&[1, 2, 2, 3, 1]]);
        nn::Sequential::new().with(nn::Linear::new(3, 5)).with_fn(|x| x.relu()).with(nn::Linear::new(5, 2))
            => "nn.Sequential(nn.Linear(3, 5), nn.ReLU(), nn.Linear(5, 2))", each(&[&[7, 3]]);
        nn::SwiGlu::new(6, 7) => "SwiGlu(6, 7)", sequences();
        nn::GroupedQueryAttention::new(24, 6, 2).rotary(nn::Rotary::new(4))
            => "GroupedQueryAttention(24, 6, 2)", each(&[&[2, 5, 24], &[1, 1, 24]]),
            |m, x| m.forward(x, Mask::causal()) => "m(x)";
        nn::MultiheadAttention::new(6, 2) => "nn.MultiheadAttention(6, 2, batch_first=True)", sequences(),
            |m, x| m.forward(x, Mask::causal()) => "m(x, x, x, attn_mask=future(x))[0]";
        nn::MultiheadAttention::new(6, 2) => "nn.MultiheadAttention(6, 2, batch_first=True)", [[randn(&[2, 3, 6]), randn(&[3, 3]), hidden()]],
            |m, x, bias, pad| m.forward(x, Mask::padding(pad).with_bias(bias)) => "m(x, x, x, pad, attn_mask=bias)[0]";
        nn::MultiheadAttention::new(6, 3) => "nn.MultiheadAttention(6, 3, batch_first=True)", memory(),
            |m, x, y, pad| m.cross(x, y, Mask::padding(pad)) => "m(x, y, y, pad)[0]";
        nn::TransformerEncoderLayer::new(6, 2, 7).dropout(0)
            => "nn.TransformerEncoderLayer(6, 2, 7, 0.0, batch_first=True)", [[randn(&[2, 3, 6]), hidden()]],
            |m, x, pad| m.forward(x, Mask::padding(pad)) => "m(x, None, pad)";
        nn::TransformerEncoderLayer::new(6, 2, 7).dropout(0).norm_first().gelu()
            => "nn.TransformerEncoderLayer(6, 2, 7, 0.0, 'gelu', batch_first=True, norm_first=True)", sequences(),
            |m, x| m.forward(x, Mask::causal()) => "m(x, future(x))";
        nn::TransformerDecoderLayer::new(6, 2, 7).dropout(0)
            => "nn.TransformerDecoderLayer(6, 2, 7, 0.0, batch_first=True)", memory(),
            |m, x, y, pad| m.forward(x, y, Mask::causal(), Mask::padding(pad)) => "m(x, y, future(x), memory_key_padding_mask=pad)";
        nn::TransformerDecoderLayer::new(6, 2, 7).dropout(0).norm_first().gelu()
            => "nn.TransformerDecoderLayer(6, 2, 7, 0.0, 'gelu', batch_first=True, norm_first=True)", memory(),
            |m, x, y, pad| m.forward(x, y, Mask::none(), Mask::padding(pad)) => "m(x, y, memory_key_padding_mask=pad)";
        nn::Lstm::new(6, 3) => "nn.LSTM(6, 3)", each(&[&[5, 2, 6], &[1, 1, 6], &[4, 6], &[3, 0, 6]]),
            |m, x| with_state(m.forward(x)) => "joined(m(x))";
        nn::Lstm::new(6, 3).num_layers(2).bidirectional().batch_first()
            => "nn.LSTM(6, 3, 2, batch_first=True, bidirectional=True)", [[randn(&[2, 5, 6]), randn(&[4, 2, 3]), randn(&[4, 2, 3])]],
            |m, x, h, c| with_state(m.forward_from(x, &nn::LstmState { hidden: h, cell: c })) => "joined(m(x, (h, c)))";
        nn::LstmCell::new(5, 3) => "nn.LSTMCell(5, 3)", [[randn(&[2, 5]), randn(&[2, 3]), randn(&[2, 3])]],
            |m, x, h, c| m.forward(x, &nn::LstmState { hidden: h, cell: c }).hidden => "m(x, (h, c))[0]";
        nn::Gru::new(6, 3) => "nn.GRU(6, 3)", each(&[&[5, 2, 6], &[1, 1, 6], &[4, 6]]),
            |m, x| joined(<[Var; 2]>::from(m.forward(x))) => "joined(m(x))";
        nn::Gru::new(6, 3).num_layers(2).bidirectional() => "nn.GRU(6, 3, 2, bidirectional=True)", [[randn(&[5, 2, 6]), randn(&[4, 2, 3])]],
            |m, x, h| joined(<[Var; 2]>::from(m.forward_from(x, h))) => "joined(m(x, h))";
        nn::GruCell::new(5, 3) => "nn.GRUCell(5, 3)", [[randn(&[2, 5]), randn(&[2, 3])]], |m, x, h| m.forward(x, h) => "m(x, h)";
    };
    judge("layers", records);
}

/// Twenty steps with a falling rate. The last layer gets a gradient only on every third.
#[train_step]
fn train(model: &[nn::Linear; 2], opt: &mut dyn Optimizer, x: &Tensor) -> Result<()> {
    for number in 0..20 {
        let mut y = model[0].forward(&step.input(x)).tanh();
        if number % 3 == 1 {
            y = model[1].forward(&y);
        }
        opt.step(y.mse(x).backward())?;
        opt.set_lr(opt.lr() * 0.95);
    }
    Ok(())
}

#[test]
#[ignore = "needs PyTorch"]
fn optimizers_match() -> Result<()> {
    let _alone = alone();
    let (x, mut records) = (randn(&[7, 5]), Vec::new());
    macro_rules! optimizers {
        ($(|$m:ident| $ours:expr => $theirs:literal, $clip:expr;)*) => { $(
            let $m = &[nn::Linear::new(5, 5), nn::Linear::new(5, 5)];
            let state = encode_state($m);
            train($m, &mut $ours, &x)?;
            records.push(json!({
                "name": stringify!($ours),
                "optimizer": $theirs,
                "clip": $clip,
                "input": encode(&x),
                "state": state,
                "state_after": encode_state($m),
            }));
        )* };
    }
    let is_bias = |name: &str, _: &Param| name.ends_with("bias");
    optimizers! {
        |m| Sgd::new(m, 0.3) => "SGD(weights + biases, 0.3)", ();
        |m| Sgd::new(m, 0.1).momentum(0.9).weight_decay(0.1) => "SGD(weights + biases, 0.1, 0.9, weight_decay=0.1)", ();
        |m| Sgd::new(m, 0.1).nesterov(0.8).clip_norm(0.3) => "SGD(weights + biases, 0.1, 0.8, nesterov=True)", 0.3;
        |m| AdamW::new(m, 0.03) => "AdamW(weights + biases, 0.03)", ();
        |m| AdamW::new(m, 0.03).weight_decay(0) => "Adam(weights + biases, 0.03)", ();
        |m| AdamW::new(m, 0.03).betas(0.8, 0.95).eps(1e-3).weight_decay(0.5).clip_norm(0.3)
            => "AdamW(weights + biases, 0.03, (0.8, 0.95), 1e-3, 0.5)", 0.3;
        |m| AdamW::new(m, 0.03).weight_decay(0.5).group(is_bias, Group::new().weight_decay(0).lr_scale(2))
            => "AdamW([dict(params=weights), dict(params=biases, lr=0.06, weight_decay=0)], 0.03, weight_decay=0.5)", ();
    }
    judge("optimizers", records);
    Ok(())
}
