//! Muon.

use super::optimizer;
use crate::{
    autodiff::Expr,
    dtype::{DType::Bf16, Number},
    kernel::Binary::Max,
    nn::{self, Module},
    optim::{
        hyper::{Hyper, Kind, Limits, SHARE, Setting},
        rule::{Moment, Rule, Terms, lerp, sqrt},
        updater::Updater,
    },
};

/// Momentum whose direction is made nearly orthogonal, by Newton-Schulz steps in bf16. By default
/// the momentum is 0.95 in Nesterov's form, there are 5 steps, and the decoupled decay is 0.1.
///
/// It is for the matrices of hidden layers. [`Module::split_params`] leaves the rest to another
/// optimizer:
///
/// ```
/// use stepscope::prelude::*;
///
/// #[train_step(call)]
/// fn train(model: &nn::Linear, muon: &mut Muon, adamw: &mut AdamW, x: &Tensor) -> Result<()> {
///     let grads = model.forward(&step.input(x)).sqr().mean().backward();
///     muon.step(grads.clone())?;
///     adamw.step(grads)
/// }
///
/// let model = nn::Linear::new(4, 3);
/// let (matrices, rest) = model.split_params(|_name, param| param.shape().len() == 2);
/// let (mut muon, mut adamw) = (Muon::new(&matrices, 0.02), AdamW::new(&rest, 3e-4));
/// train(&model, &mut muon, &mut adamw, &Tensor::randn([8, 4]))?;
/// # Ok::<(), Error>(())
/// ```
#[must_use]
pub struct Muon(Updater);

const FINITE: Limits = Limits("finite", f64::is_finite);
const POSITIVE: Limits = Limits("above zero", |x| x > 0.0);
const STEPS: Limits = Limits("a whole number below 100", |x| {
    (0.0..100.0).contains(&x) && x.fract() == 0.0
});

static RULE: Rule = Rule {
    name: "Muon",
    settings: &[
        Setting::number("momentum", &[0.95], SHARE),
        Setting::on("nesterov", Kind::Switch),
        Setting::number("ns_coefficients", &[3.4445, -4.775, 2.0315], FINITE),
        Setting {
            kind: Kind::Count,
            ..Setting::number("ns_steps", &[5.0], STEPS)
        },
        Setting::number("eps", &[1e-7], POSITIVE),
        Setting::off("match_rms_adamw", Kind::Switch),
    ],
    moments: &[Moment::new("momentum_buffer")],
    is_elementwise: false,
    update,
};

fn update<'r>(x: &Terms<'r, '_>) -> Vec<Expr<'r>> {
    let (gradient, momentum) = (x.clipped(), x.number("momentum"));
    let velocity = lerp(x.moments[0], gradient, 1.0 - momentum);
    let direction = match x.hyper.is_on("nesterov") {
        true => lerp(gradient, velocity, momentum),
        false => velocity,
    };
    let [rows, columns] = [0, 1].map(|dim| x.weight.shape()[dim] as f64);
    let norm = sqrt((direction * direction).sum_all()).binary(Max, x.number("eps"));
    let (mut ortho, [a, b, c]) = ((direction / norm).cast(Bf16), x.numbers("ns_coefficients"));
    // Products are taken on the side where they are smaller.
    let times = |left: Expr<'r>, right: Expr<'r>| match rows > columns {
        true => right.matmul(left),
        false => left.matmul(right),
    };
    for _ in 0..x.hyper.get("ns_steps") as usize {
        let gram = times(ortho, ortho.transpose(0, 1));
        let polynomial = (gram.widened() * b + gram.matmul(gram).widened() * c).cast(Bf16);
        ortho = (ortho.widened() * a + times(polynomial, ortho)).cast(Bf16);
    }
    let scale = match x.hyper.is_on("match_rms_adamw") {
        true => 0.2 * rows.max(columns).sqrt(),
        false => (rows / columns).max(1.0).sqrt(),
    };
    let step = ortho.cast(x.weight.dtype()) * (x.rate * scale);
    vec![x.shrunk() - step, velocity]
}

impl Muon {
    /// Trains the parameters that `module` has now.
    ///
    /// # Panics
    /// If any of them is not a matrix.
    #[track_caller]
    pub fn new(module: &(impl Module + ?Sized), lr: impl Number) -> Self {
        let members = nn::members(module);
        let others = (members.iter())
            .filter(|member| member.is_param && member.store.shape.len() != 2)
            .map(|member| format!("`{}` of shape {:?}", member.name, member.store.shape));
        let others = Vec::from_iter(others);
        assert!(
            others.is_empty(),
            "Muon updates only matrices, not {}. Give those to another optimizer: \
             `let (matrices, rest) = model.split_params(|_, param| param.shape().len() == 2)`",
            nn::listed(&others)
        );
        Muon(Updater::new(members, Hyper::new(&RULE, lr, 0.1)))
    }

    /// Keeps this share of the running mean of the gradients.
    #[track_caller]
    pub fn momentum(mut self, momentum: impl Number) -> Self {
        self.0.hyper.set("momentum", momentum);
        self
    }

    /// Follows the running mean itself, and does not look ahead.
    pub fn without_nesterov(mut self) -> Self {
        self.0.hyper.set("nesterov", 0);
        self
    }

    /// How many Newton-Schulz steps each update takes.
    #[track_caller]
    pub fn ns_steps(mut self, steps: usize) -> Self {
        self.0.hyper.set("ns_steps", steps);
        self
    }

    /// Each such step takes a singular value `s` to `a s + b s³ + c s⁵`.
    #[track_caller]
    pub fn ns_coefficients(mut self, a: f64, b: f64, c: f64) -> Self {
        self.0.hyper.set_all("ns_coefficients", &[a, b, c]);
        self
    }

    /// The least norm that a direction is divided by.
    #[track_caller]
    pub fn eps(mut self, eps: impl Number) -> Self {
        self.0.hyper.set("eps", eps);
        self
    }

    /// Scales steps to about the size of AdamW's, so that its learning rate and decay carry over.
    pub fn match_rms_adamw(mut self) -> Self {
        self.0.hyper.set("match_rms_adamw", 1);
        self
    }
}

optimizer!(Muon);
