//! Layer norm and RMS norm.

use smallvec::SmallVec;

use super::{
    pullback::Pullback,
    recorder::Expr,
    tape::{ALL_INPUTS, Rule, output},
};
use crate::{
    error::mistake,
    kernel::{Kernel, Norm, Real, Unary},
    shape::Meta,
};

impl<'r> Expr<'r> {
    /// Normalises the last dimension.
    pub fn normalise(
        self,
        weight: Option<Self>,
        bias: Option<Self>,
        eps: f64,
        centred: bool,
    ) -> Self {
        let x = self.to_float();
        let (rows, width, _) = x.shape().around(x.shape().dim(-1));
        let wide = x.dtype().accumulator();
        let mut inputs = SmallVec::<[_; 3]>::new();
        inputs.push(x);
        for affine in weight.into_iter().chain(bias) {
            if *affine.shape() != [width] {
                mistake!(
                    "an input of shape {:?} does not fit a weight or bias of shape {:?}",
                    x.shape(),
                    affine.shape()
                );
            }
            inputs.push(affine.cast(wide));
        }
        let norm = Norm {
            rows,
            width,
            eps: Real::new(eps),
            centred,
            weight: weight.is_some(),
            bias: bias.is_some(),
            rounded: false,
        };
        let rule = Rule {
            needs: const { &[ALL_INPUTS | output(1)] },
            apply: gradients,
        };
        x.record(
            Kernel::Norm(norm),
            &inputs,
            &[x.meta(), Meta::new(&[rows, 2], wide)],
            rule,
        )
    }
}

fn composed<'r>(norm: Norm, inputs: &[Expr<'r>]) -> Expr<'r> {
    let mut x = inputs[0].widened();
    let last = [x.shape().len() - 1];
    if norm.centred {
        x = x - x.mean(&last);
    }
    x = x * ((x * x).mean(&last) + norm.eps.get()).unary(Unary::Rsqrt);
    // The bias is added too, or it would seem to have no gradient.
    match (norm.weight, &inputs[1..]) {
        (true, [weight, bias]) => x * *weight + *bias,
        (true, [weight]) => x * *weight,
        (false, [bias]) => x + *bias,
        _ => x,
    }
}

fn gradients(p: &mut Pullback) {
    let Kernel::Norm(norm) = p.kernel() else {
        unreachable!()
    };
    if p.differentiable {
        return p.through(|inputs| composed(norm, inputs));
    }
    let scale = p.input(usize::from(norm.weight));
    let inputs = [p.input(0), p.output(1), p.gradient, scale];
    let results = [0, 1, 2].map(|i| p.meta(i.min(p.input_count() - 1)));
    let gradients = p.gradient.recorder.launch(
        Kernel::NormGrad {
            norm,
            addend: false,
            summed: false,
        },
        &inputs[..3 + usize::from(norm.weight)],
        &results[..p.input_count()],
    );
    for (position, gradient) in gradients.iter().enumerate() {
        p.give(position, |_| *gradient);
    }
}
