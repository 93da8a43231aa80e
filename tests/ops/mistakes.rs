//! A mistake in shapes names the op, the shapes and the user's line.

use stepscope::prelude::*;

use crate::common::{alone, panic_message};

/// Each row is a call, the op that its panic must start with, and what else it must say.
macro_rules! refused {
    ($($call:expr => $op:literal $(, $detail:literal)*;)*) => { $(
        let message = panic_message(|| $call);
        let row = include_str!("mistakes.rs").lines().position(|line| {
            let squeezed = |text: &str| String::from_iter(text.split_whitespace());
            squeezed(line).starts_with(&squeezed(concat!(stringify!($call), "=>")))
        });
        let start = format!("{} at {}:{}:", $op, file!(), row.unwrap() + 1);
        assert!(message.starts_with(&start), "{message:?} does not start with {start:?}");
        $(assert!(message.contains($detail), "{message:?} lacks {:?}", $detail);)*
    )* };
}

#[train_step]
fn misuse_ops() {
    let (x, y) = (step.zeros([2, 3]), step.zeros([4, 5]));
    let (ids, heads) = (step.arange(4), step.zeros([1, 2, 3, 4]));
    refused! {
        &x + &y => "add", "[2, 3]", "[4, 5]";
        &x / &y => "div", "[2, 3]", "[4, 5]";
        Tensor::ones([2]) * Tensor::ones([3]) => "mul", "[2]", "[3]";
        x.maximum(&y) => "maximum", "[2, 3]", "[4, 5]";
        x.lt(&y) => "lt", "[2, 3]", "[4, 5]";
        x.where_(y.gt(0), 0) => "where_", "[2, 3]", "[4, 5]";
        x.masked_fill(&x, 0) => "masked_fill", "bool";
        x.matmul(&y) => "matmul", "[2, 3]", "[4, 5]";
        x.linear(&y) => "linear", "[2, 3]", "[4, 5]";
        x.layer_norm(&ids, &ids, 1e-5) => "layer_norm", "[2, 3]", "[4]";
        heads.attention(&x, &y, Mask::none()) => "attention", "[1, 2, 3, 4]", "[2, 3]", "[4, 5]";
        x.mse(x.select(0, 0)) => "mse", "[2, 3]", "[3]", "never broadcasts";
        x.cross_entropy(&ids) => "cross_entropy", "[2, 3]", "[4]";
        heads.cross_entropy(step.randint(0..2, [1, 3, 4])) => "cross_entropy", "classes(1)";
        x.cross_entropy_with(&x, CrossEntropy::new().ignore_index(0)) => "cross_entropy", "probabilities";
        heads.attention(&heads, &heads, Mask::none().with_bias(&step.eye(3).gt(0))) => "attention", "allowing", "hiding";
        heads.attention(&heads, &heads, Mask::none().hiding(&step.eye(3))) => "attention", "bool";
        heads.attention(&heads, &heads, Mask::none().allowing(&x.gt(0))) => "attention", "[2, 3]", "[1, 2, 3, 3]";
        nn::Rotary::new(4).forward_at(&heads, step.zeros([1, 1])) => "rotary", "[1, 1]", "[batch, length]";
        ids.floor_divide(0) => "floor_divide", "zero";
        ids.remainder(0) => "remainder", "zero";
        ids.masked_fill(ids.eq(0), f32::NEG_INFINITY) => "masked_fill", "does not fit i64";
        ids.to_dtype(DType::U8).clamp_min(300) => "clamp_min", "300", "u8";
        ids.to_dtype(DType::U8).full_like(-1) => "full_like", "-1", "u8";
        ids.to_dtype(DType::I32).pad([1, 1], i64::MAX) => "pad", "i32";
        x.select(0, usize::MAX) => "select", "out of range";
        ids.to_dtype(DType::U8) + 300 => "add", "300", "u8";
        -1 * ids.to_dtype(DType::U8) => "mul", "-1", "u8";
        ids.to_dtype(DType::I32) - (1_i64 << 40) => "sub", "i32";
        x.nll(&ids) => "nll", "[2, 3]", "[4]";
        x.reshape([4, 5]) => "reshape", "[2, 3]", "[4, 5]";
        x.expand([4, 3]) => "expand", "[2, 3]", "[4, 3]";
        x.permute([0, 0]) => "permute", "[2, 3]", "[0, 0]";
        x.narrow(1, 2, 2) => "narrow", "[2, 3]";
        x.sum_dim(2, false) => "sum_dim", "dimension 2", "[2, 3]";
        x.sum_dim([1, -1], false) => "sum_dim", "twice";
        Var::cat(&[&x, &y], 0) => "cat", "[2, 3]", "[4, 5]";
        Var::stack(&[&x, &y], 0) => "stack", "[2, 3]", "[4, 5]";
        x.gather(1, &ids) => "gather", "[2, 3]", "[4]";
        x.index_select(0, &y) => "index_select", "integers";
        x.index_add(0, &ids, &y) => "index_add", "[4, 3]", "[4, 5]";
        heads.conv2d(step.zeros([5, 3, 1, 1]), Conv::new()) => "conv2d", "[1, 2, 3, 4]", "[5, 3, 1, 1]";
        heads.conv2d(step.zeros([5, 2, 4, 4]), Conv::new()) => "conv2d", "[1, 2, 3, 4]", "[5, 2, 4, 4]";
        heads.conv2d(&heads, Conv::new().stride(0)) => "conv2d", "stride";
        heads.conv2d(&heads, Conv::new().groups(0)) => "conv2d", "groups = 0";
        heads.conv2d(&heads, Conv::new().padding([1, 1, 1])) => "conv2d", "padding";
        x.conv2d(&heads, Conv::new()) => "conv2d", "[2, 3]", "height, width";
        heads.conv_transpose2d(&heads, Conv::new()) => "conv_transpose2d", "[1, 2, 3, 4]";
        heads.max_pool2d(4) => "max_pool2d", "[1, 2, 3, 4]", "window of 4";
        heads.interpolate([4], Interpolation::Nearest) => "interpolate", "[1, 2, 3, 4]", "[4]";
        heads.group_norm(2, &ids, 0, 1e-5) => "group_norm", "[1, 2, 3, 4]", "[4]";
        Var::einsum("ij,jk", &[&x, &y]) => "einsum", "[2, 3]", "[4, 5]";
        Var::einsum("ij->ii", &[&x]) => "einsum", "only once";
        x.i((0, 3)) => "i", "position 3", "[2, 3]";
        x.pad([1, 2, 3], 0) => "pad", "[1, 2, 3]", "[2, 3]";
        x.pad_with([3, 0], Padding::Reflect) => "pad", "[2, 3]";
        x.topk(4, 1) => "topk", "[2, 3]";
        x.slice_scatter(&y, 0, 0) => "slice_scatter", "[2, 3]", "[4, 5]";
    }
}

#[test]
fn ops_name_themselves_the_shapes_and_the_line() {
    let _alone = alone();
    misuse_ops();
}

#[train_step]
fn misuse_layers() {
    let x = step.zeros([2, 3, 5]);
    refused! {
        nn::Linear::new(4, 7).forward(&x) => "linear", "[2, 3, 5]", "[7, 4]";
        nn::LayerNorm::new(4).forward(&x) => "layer_norm", "[2, 3, 5]", "[4]";
        nn::MultiheadAttention::new(4, 2).forward(&x, Mask::none()) => "linear", "[2, 3, 5]", "[12, 4]";
        nn::Conv1d::new(4, 7, 3).forward(&x) => "conv1d", "[2, 3, 5]", "[7, 4, 3]";
        nn::Conv1d::new(4, 7, 3).groups(2) => "conv1d", "2 groups";
        nn::GroupNorm::new(1, 4).forward(&x) => "group_norm", "[2, 3, 5]", "[4]";
        nn::Rotary::new(6).forward(&x) => "rotary", "[2, 3, 5]";
        nn::SwiGlu::new(4, 7).forward(&x) => "linear", "[2, 3, 5]", "[7, 4]";
        nn::Sequential::new().with(nn::RmsNorm::new(4)).forward(&x) => "rms_norm", "[2, 3, 5]", "[4]";
    }
}

#[test]
fn layers_name_the_shapes_and_the_line() {
    let _alone = alone();
    misuse_layers();
}

fn an_index_out_of_range_is_an_error(device: &Device) -> Result<()> {
    let x = Tensor::zeros([2, 3]).to(device)?;
    for index in [3_i64, -1] {
        let ids = Tensor::from_vec(vec![0, index], [2]).to(device)?;
        let column = ids.unsqueeze(1);
        let calls: [&dyn Fn() -> Tensor; 6] = [
            &|| x.index_select(1, &ids),
            &|| x.gather(1, &column),
            &|| x.scatter_add(1, &column, 1.0),
            &|| x.cross_entropy(&ids),
            &|| x.nll(&ids),
            &|| ids.one_hot(3),
        ];
        for call in calls {
            assert_eq!(
                call().to_vec::<f32>().unwrap_err().kind(),
                ErrorKind::BadIndex
            );
        }
    }
    Ok(())
}

on_both_devices!(an_index_out_of_range_is_an_error);
