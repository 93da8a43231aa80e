use stepscope::prelude::*;

use crate::inputs::*;

cases! {
    pairs(real, real), |x, y| x.mse(y) => "F.mse_loss(x, y)";
    pairs(real, real), |x, y| x.l1(y) => "F.l1_loss(x, y)";
    pairs(real, real), |x, y| x.huber(y, 0.75) => "F.huber_loss(x, y, delta=0.75)";
    pairs(real, share), |x, y| x.bce_with_logits(y) => "F.binary_cross_entropy_with_logits(x, y)";
    each(&[&[3, 2]]), |x| x.bce_with_logits(1.0) => "F.binary_cross_entropy_with_logits(x, torch.ones_like(x))";
    classes(), |x, t| x.cross_entropy(t) => "F.cross_entropy(x, t)";
    [smooth([real(&[2, 3, 5]), indices(5, &[2, 3])])], |x, t| x.cross_entropy(t) => "F.cross_entropy(x.mT, t)";
    classes(), |x, t| x.cross_entropy_with(t, CrossEntropy::new().ignore_index(1).label_smoothing(0.1))
        => "F.cross_entropy(x, t, ignore_index=1, label_smoothing=0.1)";
    classes(), |x, t| x.cross_entropy_with(t, CrossEntropy::new().ignore_index(1).reduction(Reduction::None))
        => "F.cross_entropy(x, t, ignore_index=1, reduction='none')";
    classes(), |x, t| x.cross_entropy_with(t, CrossEntropy::new().reduction(Reduction::Sum))
        => "F.cross_entropy(x, t, reduction='sum')";
    [smooth([real(&[3, 5]), share(&[3, 5])])],
        |x, p| x.cross_entropy_with(p, CrossEntropy::new().label_smoothing(0.2))
        => "F.cross_entropy(x, p, label_smoothing=0.2)";
    [smooth([real(&[2, 3, 3, 3]), indices(3, &[2, 3, 3])]), smooth([real(&[2, 5, 3]), indices(5, &[2, 3])])],
        |x, t| x.cross_entropy_with(t, CrossEntropy::new().classes(1).ignore_index(0).reduction(Reduction::None))
        => "F.cross_entropy(x, t, ignore_index=0, reduction='none')";
    [smooth([real(&[2, 3, 4, 5]), share(&[2, 3, 4, 5])])],
        |x, p| x.cross_entropy_with(p, CrossEntropy::new().classes(1).label_smoothing(0.2))
        => "F.cross_entropy(x, p, label_smoothing=0.2)";
    [reals(&[&[2, 3, 5], &[2, 3, 5]])], |x, y| x.cross_entropy(y.softmax(-1)) => "F.cross_entropy(x.mT, y.softmax(-1).mT)";
    [smooth([real(&[2, 3, 4]), indices(3, &[2, 4])])],
        |x, t| x.weighted_cross_entropy(t, given(&[0.5, 2.0, 1.25], &[3]), CrossEntropy::new().classes(1))
        => "F.cross_entropy(x, t, x.new_tensor([0.5, 2, 1.25]))";
    classes(), |x, t| x.nll(t) => "F.nll_loss(x, t)";
    pairs(real, real), |x, y| x.smooth_l1(y, 0.5) => "F.smooth_l1_loss(x, y, beta=0.5)";
    pairs(real, real), |x, y| x.loss(y, Loss::SmoothL1(0.0), Reduction::Sum) => "F.l1_loss(x, y, reduction='sum')";
    pairs(real, real), |x, y| x.loss(y, Loss::Mse, Reduction::None) => "F.mse_loss(x, y, reduction='none')";
    &pairs(share, share)[..3], |x, y| x.bce(y) => "F.binary_cross_entropy(x, y)";
    [edge([given(&[0.0, 1.0], &[2])])], |x| x.bce(x.eq(0)) => "F.binary_cross_entropy(x, (x == 0).double())";
    &pairs(real, share)[..3], |x, y| x.kl_div(y) => "F.kl_div(x, y, reduction='batchmean')";
    each(&[&[2, 3]]), |x| x.kl_div(x.gt(0)) => "F.kl_div(x, (x > 0).double(), reduction='batchmean')";
    &classes()[..1], |x, t| x.weighted_cross_entropy(t, given(&[0.5, 2.0, 1.25], &[3]), CrossEntropy::new())
        => "F.cross_entropy(x, t, x.new_tensor([0.5, 2, 1.25]))";
    &classes()[..1], |x, t| {
        let options = CrossEntropy::new().ignore_index(0).label_smoothing(0.1);
        x.weighted_cross_entropy(t, given(&[0.5, 2.0, 1.25], &[3]), options)
    } => "F.cross_entropy(x, t, x.new_tensor([0.5, 2, 1.25]), ignore_index=0, label_smoothing=0.1)";
}

fn pairs(prediction: fn(&[usize]) -> Tensor, target: fn(&[usize]) -> Tensor) -> [Inputs; 4] {
    [
        smooth([prediction(&[3, 7]), target(&[3, 7])]),
        smooth([prediction(&[]), target(&[])]),
        edge([prediction(&[0]), target(&[0])]),
        edge([
            given(&[0.0, 1.0, 1.0, 0.0], &[4]),
            given(&[0.0, 1.0, 0.0, 0.75], &[4]),
        ]),
    ]
}

fn classes() -> [Inputs; 5] {
    let masked = given(&[0.5, -INF, 2.0, 900.0, 1.0, -INF], &[2, 3]);
    [
        smooth([real(&[7, 3]), given(&[0_i64, 1, 2, 2, 1, 0, 2], &[7])]),
        smooth([real(&[1, 1]), given(&[0_i64], &[1])]),
        smooth([real(&[131]), given(&[130_i64], &[])]),
        edge([real(&[0, 3]), indices(3, &[0])]),
        edge([masked, given(&[2_i64, 0], &[2])]),
    ]
}
