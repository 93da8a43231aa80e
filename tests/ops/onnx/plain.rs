//! Elementwise ops, reductions, shapes, indices and losses.

use stepscope::prelude::*;

use super::node::{Node, translations};

translations! {
    "Abs" => |_, x| x.abs();
    "Acos" => |_, x| x.acos();
    "Asin" => |_, x| x.asin();
    "Atan" => |_, x| x.atan();
    "Ceil" => |_, x| x.ceil();
    "Cos" => |_, x| x.cos();
    "Cosh" => |_, x| x.cosh();
    "Erf" => |_, x| x.erf();
    "Exp" => |_, x| x.exp();
    "Expm1" => |_, x| x.expm1();
    "Floor" => |_, x| x.floor();
    "HardSwish" => |_, x| x.hardswish();
    "IsNaN" => |_, x| x.isnan();
    "Log" => |_, x| x.ln();
    "Log1p" => |_, x| x.log1p();
    "Mish" => |_, x| x.mish();
    "Neg" => |_, x| -x;
    "Not" => |_, x| x.logical_not();
    "Reciprocal" => |_, x| x.reciprocal();
    "Relu" => |_, x| x.relu();
    "Round" => |_, x| x.round();
    "Sigmoid" => |_, x| x.sigmoid();
    "Sign" => |_, x| x.sign();
    "Sin" => |_, x| x.sin();
    "Sinh" => |_, x| x.sinh();
    "Softplus" => |_, x| x.softplus();
    "Sqrt" => |_, x| x.sqrt();
    "Swish" => |_, x| x.silu();
    "Tan" => |_, x| x.tan();
    "Tanh" => |_, x| x.tanh();
    "Elu" => |n, x| x.elu(n.float("alpha", 1.0));
    "LeakyRelu" => |n, x| x.leaky_relu(n.float("alpha", 0.01));
    "Gelu" => |n, x| if n.text("approximate", "") == "tanh" { x.gelu_tanh() } else { x.gelu() };
    "IsInf" => |n, x| (n.int("detect_negative", 1) + n.int("detect_positive", 1) == 2).then(|| x.isinf())?;
    "Cast" => |n, x| x.to_dtype(n.outputs[0].dtype());
    "Add" => |_, x, y| x + y(1)?;
    "Sub" => |_, x, y| x - y(1)?;
    "Mul" => |_, x, y| x * y(1)?;
    "Div" => |_, x, y| (x / y(1)?).to_dtype(x.dtype());
    "Pow" => |_, x, y| x.pow(y(1)?).to_dtype(x.dtype());
    "Mod" => |n, x, y| n.without(&["fmod"]).and(y(1)).map(|y| x.remainder(y))?;
    "Max" => |_, x, y| (1..).map_while(y).fold(x.clone(), |x, y| x.maximum(y));
    "Min" => |_, x, y| (1..).map_while(y).fold(x.clone(), |x, y| x.minimum(y));
    "And" => |_, x, y| x.logical_and(y(1)?);
    "Or" => |_, x, y| x.logical_or(y(1)?);
    "Xor" => |_, x, y| x.logical_xor(y(1)?);
    "Equal" => |_, x, y| x.eq(y(1)?);
    "Greater" => |_, x, y| x.gt(y(1)?);
    "GreaterOrEqual" => |_, x, y| x.ge(y(1)?);
    "Less" => |_, x, y| x.lt(y(1)?);
    "LessOrEqual" => |_, x, y| x.le(y(1)?);
    "Where" => |_, x, y| y(1)?.where_(x, y(2)?);
    "Clip" => |_, x, y| x.clamp(y(1).unwrap_or(x.min()), y(2).unwrap_or(x.max()));

    "ReduceSum" => |n, x| reduce(n, x, |x, dims, keep| x.sum_dim(dims, keep));
    "ReduceMean" => |n, x| reduce(n, x, |x, dims, keep| x.mean_dim(dims, keep));
    "ReduceProd" => |n, x| reduce(n, x, |x, dims, keep| x.prod_dim(dims, keep));
    "ReduceL2" => |n, x| reduce(n, x, |x, dims, keep| x.norm_dim(dims, keep));
    "ReduceLogSumExp" => |n, x| reduce(n, x, |x, dims, keep| x.logsumexp(dims, keep));
    "ReduceMax" => |n, x| reduce(n, filled(x)?, |x, dims, keep| x.amax(dims, keep));
    "ReduceMin" => |n, x| reduce(n, filled(x)?, |x, dims, keep| x.amin(dims, keep));
    "ArgMax" => |n, x| kept(n, x.argmax(n.without(&["select_last_index"])?.int("axis", 0)));
    "ArgMin" => |n, x| kept(n, x.argmin(n.without(&["select_last_index"])?.int("axis", 0)));
    "CumSum" => |n, x| x.cumsum(n.without(&["exclusive", "reverse"])?.list(1)?[0]);
    "CumProd" => |n, x| x.cumprod(n.without(&["exclusive", "reverse"])?.list(1)?[0]);
    "Softmax" => |n, x| x.softmax(n.int("axis", -1));
    "LogSoftmax" => |n, x| x.log_softmax(n.int("axis", -1));
    "LpNormalization" => |n, x| (n.int("p", 2) == 2).then(|| x.normalize(n.int("axis", -1)))?;
    "TopK" => |n, x| {
        let (k, axis) = (n.sizes(1)?[0], n.int("axis", -1));
        let (values, positions) = if n.int("largest", 1) == 1 { x.topk(k, axis) } else { x.sort(axis, false) };
        vec![values.narrow(axis, 0, k), positions.narrow(axis, 0, k)]
    };

    "Concat" => |n, _, y| Var::cat(&Vec::from_iter((0..).map_while(y)), n.int("axis", 0));
    "Expand" => |n, x| x.expand(n.outputs[0].shape());
    "Flatten" => |n, x| (n.int("axis", 1) == 1).then(|| x.flatten_from(1))?;
    "Reshape" => |n, x| {
        let size = |(dim, size)| if size == 0 && !n.flag("allowzero") { x.size(dim) as i64 } else { size };
        x.reshape(Vec::from_iter(n.list(1)?.into_iter().enumerate().map(size)))
    };
    "Squeeze" => |n, x| x.squeeze(n.list(1)?[0]);
    "Unsqueeze" => |n, x| {
        let mut axes = n.list(1)?;
        axes.sort_unstable();
        axes.into_iter().fold(x.clone(), |x, axis| x.unsqueeze(axis))
    };
    "Transpose" => |n, x| x.permute(n.ints("perm").unwrap_or((0..x.ndim() as i64).rev().collect()));
    "Tile" => |n, x| x.repeat(n.sizes(1)?);
    "Trilu" => |n, x| {
        let diagonal = n.list(1).map_or(0, |k| k[0]);
        if n.int("upper", 1) == 1 { x.triu(diagonal) } else { x.tril(diagonal) }
    };
    "Split" => |n, x| match n.sizes(1) {
        Some(sizes) => x.split_sizes(sizes, n.int("axis", 0)),
        None => x.chunk(n.outputs.len(), n.int("axis", 0)),
    };
    "Slice" => |n, x| {
        let mut x = x.clone();
        for (i, (start, end)) in n.list(1)?.into_iter().zip(n.list(2)?).enumerate() {
            let step = usize::try_from(n.list(4).map_or(1, |steps| steps[i])).ok()?;
            x = x.slice_by(n.list(3).map_or(i as i64, |axes| axes[i]), start..end, step);
        }
        x
    };
    "Pad" => |n, x, y| {
        let (pads, mut amounts) = (n.list(1)?, vec![0; 2 * x.ndim()]);
        let axes = n.list(3).unwrap_or((0..x.ndim() as i64).collect());
        for (i, axis) in axes.iter().enumerate() {
            let pair = 2 * (-1 - axis).rem_euclid(x.ndim() as i64) as usize;
            (amounts[pair], amounts[pair + 1]) = (pads[i], pads[i + axes.len()]);
        }
        // As in PyTorch, cropping comes first, so it cannot reach into the padding.
        let mut pairs = amounts.chunks(2).zip(x.shape().iter().rev());
        pairs.all(|(pair, size)| pair[0].min(0) + pair[1].min(0) >= -(*size as i64)).then_some(())?;
        match n.text("mode", "constant") {
            "edge" => x.pad_with(amounts, Padding::Replicate),
            "reflect" => x.pad_with(amounts, Padding::Reflect),
            "wrap" => x.pad_with(amounts, Padding::Circular),
            _ => x.pad(amounts, y(2).map_or(0.0, |value| value.item().unwrap())),
        }
    };

    "Gather" => |n, x, y| x.index_select(n.int("axis", 0), unsigned(y(1)?)?);
    "GatherElements" => |n, x, y| x.gather(n.int("axis", 0), unsigned(y(1)?)?);
    "ScatterElements" => |n, x, y| match n.text("reduction", "none") {
        "none" => x.scatter(n.int("axis", 0), unsigned(y(1)?)?, y(2)?),
        "add" => x.scatter_add(n.int("axis", 0), y(1)?, y(2)?),
        _ => return None,
    };
    "OneHot" => |n, x, y| {
        let (classes, values) = (n.sizes(1)?[0], y(2)?);
        let x = unsigned(x.to_dtype(DType::I64)).filter(|x| x.max().item().unwrap() < classes as f32)?;
        let mut order = Vec::from_iter(0..x.ndim());
        order.insert(n.int("axis", -1).rem_euclid(x.ndim() as i64 + 1) as usize, x.ndim());
        values.i(1).where_(x.one_hot(classes).permute(order).eq(1), values.i(0))
    };

    "MatMul" => |_, x, y| x.matmul(y(1)?);
    "Einsum" => |n, _, y| Var::einsum(n.text("equation", ""), &Vec::from_iter((0..).map_while(y)));
    "Gemm" => |n, x, y| {
        let [a, b] = [(x.clone(), "transA"), (y(1)?, "transB")].map(|(x, flag)| if n.flag(flag) { x.t() } else { x });
        let product = x.dtype().is_float().then(|| a.matmul(b) * n.float("alpha", 1.0))?;
        y(2).map_or(product.clone(), |c| product + c * n.float("beta", 1.0))
    };
    "SoftmaxCrossEntropyLoss" => |n, x, y| {
        let reduction = match n.text("reduction", "mean") {
            "mean" => Reduction::Mean,
            "sum" => Reduction::Sum,
            _ => Reduction::None,
        };
        let options = CrossEntropy::new().reduction(reduction).ignore_index(n.int("ignore_index", -100));
        let loss = match y(2) {
            Some(weights) => classes_last(x).weighted_cross_entropy(y(1)?, weights, options),
            None => classes_last(x).cross_entropy_with(y(1)?, options),
        };
        vec![loss, x.log_softmax(1)]
    };
    "NegativeLogLikelihoodLoss" => |n, x, y| {
        let plain = y(2).is_none() && n.text("reduction", "mean") == "mean" && n.int("ignore_index", -100) == -100;
        classes_last(plain.then_some(x)?).nll(y(1)?)
    };
}

fn reduce<'s>(n: &Node, x: &Var<'s>, op: fn(&Var<'s>, Vec<i64>, bool) -> Var<'s>) -> Var<'s> {
    let all = if n.flag("noop_with_empty_axes") {
        0
    } else {
        x.ndim() as i64
    };
    let dims = n.list(1).filter(|axes| !axes.is_empty());
    op(
        x,
        dims.unwrap_or((0..all).collect()),
        n.int("keepdims", 1) == 1,
    )
}

/// As in PyTorch, an empty value has no extreme.
fn filled<'a, 's>(x: &'a Var<'s>) -> Option<&'a Var<'s>> {
    (x.numel() > 0).then_some(x)
}

/// As in PyTorch's `gather`, an index may not be negative.
fn unsigned(indices: Var) -> Option<Var> {
    (indices.lt(0).any().item().unwrap() == 0.0).then_some(indices)
}

fn kept<'s>(n: &Node, x: Var<'s>) -> Var<'s> {
    if n.int("keepdims", 1) == 1 {
        x.unsqueeze(n.int("axis", 0))
    } else {
        x
    }
}

fn classes_last<'s>(x: &Var<'s>) -> Var<'s> {
    x.permute(Vec::from_iter(
        (0..x.ndim()).filter(|dim| *dim != 1).chain([1]),
    ))
}
