//! Convolution, pooling, resizing, norms and attention.

use stepscope::prelude::*;

use super::node::{Node, translations};

translations! {
    "Conv" => |n, x, y| {
        let (x, options) = match n.text("auto_pad", "NOTSET") {
            "NOTSET" => (x.pad(amounts(n), 0), conv(n)),
            _ => (x.clone(), conv(n).same_padding()),
        };
        x.conv2d(y(1)?, options)
    };
    "ConvTranspose" => |n, x, y| {
        let extra = n.without(&["auto_pad", "output_shape"])?.ints("output_padding").unwrap_or(vec![0]);
        let options = conv(n).padding(even_padding(n)?).output_padding(extra);
        match x.ndim() {
            3 => x.conv_transpose1d(y(1)?, options),
            4 => x.conv_transpose2d(y(1)?, options),
            _ => x.conv_transpose3d(y(1)?, options),
        }
    };
    "MaxPool" => |n, x| match x.ndim() {
        3 => x.max_pool1d(pool(n)?),
        4 => x.max_pool2d(pool(n)?),
        _ => x.max_pool3d(pool(n)?),
    };
    "AveragePool" => |n, x| {
        // With a dilation, this case counts what hangs over the end. PyTorch never does.
        n.without(&["dilations"]).or(n.without(&["ceil_mode"])).or(n.without(&["count_include_pad"]))?;
        let window = if n.flag("count_include_pad") { pool(n)? } else { pool(n)?.exclude_padding() };
        match x.ndim() {
            3 => x.avg_pool1d(window),
            4 => x.avg_pool2d(window),
            _ => x.avg_pool3d(window),
        }
    };
    "GlobalAveragePool" => |_, x| x.adaptive_avg_pool2d(1);
    "Resize" => |n, x| {
        // Its antialiasing repeats the edges, where PyTorch's and ours leave out what lies beyond them.
        n.without(&["antialias", "exclude_outside", "cubic_coeff_a", "keep_aspect_ratio_policy"])?;
        let sizes = &n.outputs[0].shape()[2..];
        // With a scale, ONNX places its samples by that rather than by the sizes.
        let whole = |(size, own): (&usize, &usize)| size.is_multiple_of(*own);
        (n.list(3).is_some() || sizes.iter().zip(&x.shape()[2..]).all(whole)).then_some(())?;
        let mode = match (n.text("mode", "nearest"), n.text("coordinate_transformation_mode", "half_pixel")) {
            ("nearest", "half_pixel") if n.list(3).is_none() => Interpolation::Nearest,
            ("linear", "half_pixel") => Interpolation::Linear,
            ("linear", "align_corners") => Interpolation::LinearAligned,
            ("cubic", "half_pixel") => Interpolation::Cubic,
            ("cubic", "align_corners") => Interpolation::CubicAligned,
            _ => return None,
        };
        x.interpolate(sizes, mode)
    };
    "GridSample" => |n, x, y| {
        let options = GridSample::new()
            .mode(match n.text("mode", "linear") {
                "nearest" => Interpolation::Nearest,
                "linear" => Interpolation::Linear,
                _ => Interpolation::Cubic,
            })
            .padding_mode(match n.text("padding_mode", "zeros") {
                "zeros" => Padding::Zeros,
                "border" => Padding::Replicate,
                _ => Padding::Reflect,
            });
        x.grid_sample(y(1)?, if n.flag("align_corners") { options.align_corners() } else { options })
    };
    "DepthToSpace" => |n, x| {
        let factor = n.int("blocksize", 1) as usize;
        let x = if n.text("mode", "DCR") == "DCR" { regrouped(x, factor * factor) } else { x.clone() };
        x.pixel_shuffle(factor)
    };
    "SpaceToDepth" => |n, x| {
        let blocks = x.pixel_unshuffle(n.int("blocksize", 1) as usize);
        if n.text("mode", "DCR") == "DCR" { regrouped(&blocks, x.size(1)) } else { blocks }
    };
    "Col2Im" => |n, x| {
        let size = n.list(1).filter(|size| size.len() == 2)?;
        x.fold(size, n.list(2)?, conv(n).padding(even_padding(n)?))
    };
    "PRelu" => |_, x, y| {
        let slopes = y(1)?.expand(x.shape()).flatten();
        x.reshape([1, -1]).prelu(slopes).reshape(x.shape())
    };
    "LayerNormalization" => |n, x, y| {
        let rows = x.flatten_from(n.int("axis", -1));
        rows.layer_norm(y(1)?.flatten(), y(2)?.flatten(), n.float("epsilon", 1e-5)).reshape(x.shape())
    };
    "RMSNormalization" => |n, x, y| {
        let rows = x.flatten_from(n.int("axis", -1));
        rows.rms_norm(y(1)?.flatten(), n.float("epsilon", 1e-5)).reshape(x.shape())
    };
    "GroupNormalization" => |n, x, y| x.group_norm(n.int("num_groups", 1) as usize, y(1)?, y(2)?, n.float("epsilon", 1e-5));
    "InstanceNormalization" => |n, x, y| x.group_norm(x.size(1), y(1)?, y(2)?, n.float("epsilon", 1e-5));
    "BatchNormalization" => |n, x, y| {
        let norm = nn::BatchNorm::new(x.size(1)).eps(n.float("epsilon", 1e-5));
        norm.weight.set(y(1)?.detach());
        norm.bias.set(y(2)?.detach());
        norm.running_mean.set(y(3)?.detach());
        norm.running_var.set(y(4)?.detach());
        x.step().with_training(n.flag("training_mode"), || norm.forward(x))
    };
    "Attention" => |n, x, y| attention(n, [x.clone(), y(1)?, y(2)?], y(3), y(4).zip(y(5)))?;
}

fn attention<'s>(
    n: &Node,
    qkv: [Var<'s>; 3],
    bias: Option<Var<'s>>,
    past: Option<(Var<'s>, Var<'s>)>,
) -> Option<Var<'s>> {
    n.without(&["softcap", "left_window_size", "right_window_size"])
        .filter(|n| n.inputs.len() <= 6)?;
    let by_head = |x: &Var<'s>, heads| match *x.shape() {
        [batch, length, _] => x
            .reshape([batch as i64, length as i64, n.int(heads, 1), -1])
            .transpose(1, 2),
        _ => x.clone(),
    };
    let (q, mut k, mut v) = (
        by_head(&qkv[0], "q_num_heads"),
        by_head(&qkv[1], "kv_num_heads"),
        by_head(&qkv[2], "kv_num_heads"),
    );
    let cached = past.as_ref().map_or(0, |(keys, _)| keys.size(2));
    if let Some((keys, values)) = past {
        (k, v) = (Var::cat(&[keys, k], 2), Var::cat(&[values, v], 2));
    }
    // ONNX's causal queries follow the cache, and ours are the last positions.
    let (mut mask, seen) = match n.flag("is_causal") {
        true => (Mask::causal(), cached + q.size(2)),
        false => (Mask::none(), k.size(2)),
    };
    let bias = bias.map(|x| x.slice(-1, ..seen));
    match &bias {
        Some(allowed) if allowed.dtype() == DType::Bool => mask = mask.allowing(allowed),
        Some(bias) => mask = mask.with_bias(bias),
        None => {}
    }
    let scale = n.float("scale", (q.size(3) as f64).sqrt().recip());
    let mixed = q.attention(
        k.slice(2, ..seen),
        v.slice(2, ..seen),
        mask.with_scale(scale),
    );
    Some(if qkv[0].ndim() == 3 {
        mixed.transpose(1, 2).flatten_from(2)
    } else {
        mixed
    })
}

/// The channels, which are so many runs, as one of each run at a time.
fn regrouped<'s>(x: &Var<'s>, runs: usize) -> Var<'s> {
    let split = [x.size(0), runs, x.size(1) / runs, x.size(2) * x.size(3)];
    x.reshape(split).transpose(1, 2).reshape(x.shape())
}

fn conv(n: &Node) -> Conv {
    let each = |name| n.ints(name).unwrap_or(vec![1]);
    Conv::new()
        .stride(each("strides"))
        .dilation(each("dilations"))
        .groups(n.int("group", 1) as usize)
}

/// ONNX lists all the beginnings and then all the ends.
fn amounts(n: &Node) -> Vec<i64> {
    let pads = n.ints("pads").unwrap_or_default();
    let (before, after) = pads.split_at(pads.len() / 2);
    before
        .iter()
        .zip(after)
        .rev()
        .flat_map(|(before, after)| [*before, *after])
        .collect()
}

fn even_padding(n: &Node) -> Option<Vec<i64>> {
    let pads = n.ints("pads").unwrap_or(vec![0, 0]);
    let (before, after) = pads.split_at(pads.len() / 2);
    (before == after).then(|| before.to_vec())
}

fn pool(n: &Node) -> Option<Pool> {
    let each = |name| n.ints(name).unwrap_or(vec![1]);
    let (sizes, padding) = (
        n.without(&["auto_pad"])?.ints("kernel_shape")?,
        even_padding(n)?,
    );
    // As in PyTorch, the padding is at most half the window.
    (2 * padding[0] <= sizes[0]).then_some(())?;
    let pool = Pool::new(sizes)
        .stride(each("strides"))
        .dilation(each("dilations"))
        .padding(padding);
    Some(if n.flag("ceil_mode") {
        pool.ceil_mode()
    } else {
        pool
    })
}
