//! MobileNetV2.

use stepscope::{nn::Layer, prelude::*};

use crate::job::{Job, Setup, pictures};

/// Each stage's expansion, channels, blocks and stride.
const STAGES: [[usize; 4]; 7] = [
    [1, 16, 1, 1],
    [6, 24, 2, 2],
    [6, 32, 3, 2],
    [6, 64, 4, 2],
    [6, 96, 3, 1],
    [6, 160, 3, 2],
    [6, 320, 1, 1],
];

fn normed(conv: nn::Conv2d) -> nn::Sequential {
    let norm = nn::BatchNorm::new(conv.weight.shape()[0]);
    nn::Sequential::new().with(conv.without_bias()).with(norm)
}

fn activated(conv: nn::Conv2d) -> nn::Sequential {
    normed(conv).with_fn(|x| x.clamp(0.0, 6.0))
}

#[derive(Module)]
struct Block {
    layers: nn::Sequential,
}

impl Layer for Block {
    fn forward<'s>(&self, x: &Var<'s>) -> Var<'s> {
        let y = self.layers.forward(x);
        if y.shape() == x.shape() { y + x } else { y }
    }
}

pub fn job(setup: &Setup) -> Result<Job> {
    let (rows, side) = setup.pick((128, 224), (4, 64));
    let mut model = activated(nn::Conv2d::new(3, 32, 3).stride(2).padding(1));
    let mut inputs = 32;
    for [expansion, outputs, blocks, stride] in STAGES {
        for block in 0..setup.depth(blocks) {
            let (width, stride) = (inputs * expansion, if block == 0 { stride } else { 1 });
            let widen = match expansion {
                1 => nn::Sequential::new(),
                _ => activated(nn::Conv2d::new(inputs, width, 1)),
            };
            let depthwise = nn::Conv2d::new(width, width, 3).groups(width);
            let layers = widen
                .with(activated(depthwise.stride(stride).padding(1)))
                .with(normed(nn::Conv2d::new(width, outputs, 1)));
            (model, inputs) = (model.with(Block { layers }), outputs);
        }
    }
    let model = model
        .with(activated(nn::Conv2d::new(inputs, 1280, 1)))
        .with_fn(|x| x.adaptive_avg_pool2d(1).flatten_from(1))
        .with(nn::Linear::new(1280, 1000));
    model.to(&setup.device)?;
    let opt = Sgd::new(&model, 0.01).momentum(0.9).weight_decay(1e-4);
    let batch = pictures(&setup.device, rows, side)?;
    Ok(Job::classifying(model, opt, vec![batch]))
}
