//! ResNet-50, with the stride in each block's second convolution.

use stepscope::{nn::Layer, prelude::*};

use crate::job::{Job, Setup, pictures};

fn normed_conv(inputs: usize, outputs: usize, kernel: usize, stride: usize) -> nn::Sequential {
    let conv = nn::Conv2d::new(inputs, outputs, kernel)
        .stride(stride)
        .padding(kernel / 2)
        .without_bias();
    let deviation = (2.0 / (outputs * kernel * kernel) as f64).sqrt();
    conv.weight
        .set(nn::init::normal(conv.weight.shape(), deviation));
    nn::Sequential::new()
        .with(conv)
        .with(nn::BatchNorm::new(outputs))
}

#[derive(Module)]
struct Bottleneck {
    narrow: nn::Sequential,
    mix: nn::Sequential,
    widen: nn::Sequential,
    shortcut: Option<nn::Sequential>,
}

impl Layer for Bottleneck {
    fn forward<'s>(&self, x: &Var<'s>) -> Var<'s> {
        let hidden = self.mix.forward(&self.narrow.forward(x).relu()).relu();
        let y = self.widen.forward(&hidden);
        let shortcut = self.shortcut.as_ref().map(|layer| layer.forward(x));
        (y + shortcut.as_ref().unwrap_or(x)).relu()
    }
}

pub fn job(setup: &Setup) -> Result<Job> {
    let (rows, side, base) = setup.pick((128, 224, 64), (4, 32, 8));
    let mut model = nn::Sequential::new()
        .with(normed_conv(3, base, 7, 2))
        .with_fn(|x| x.relu().max_pool2d(Pool::new(3).stride(2).padding(1)));
    let mut inputs = base;
    for (stage, blocks) in [3, 4, 6, 3].into_iter().enumerate() {
        let width = base << stage;
        for block in 0..setup.depth(blocks) {
            let stride = if block == 0 && stage > 0 { 2 } else { 1 };
            model = model.with(Bottleneck {
                narrow: normed_conv(inputs, width, 1, 1),
                mix: normed_conv(width, width, 3, stride),
                widen: normed_conv(width, 4 * width, 1, 1),
                shortcut: (block == 0).then(|| normed_conv(inputs, 4 * width, 1, stride)),
            });
            inputs = 4 * width;
        }
    }
    let model = model
        .with_fn(|x| x.adaptive_avg_pool2d(1).flatten_from(1))
        .with(nn::Linear::new(inputs, 1000));
    model.to(&setup.device)?;
    let opt = Sgd::new(&model, 0.01).momentum(0.9).weight_decay(1e-4);
    let batch = pictures(&setup.device, rows, side)?;
    Ok(Job::classifying(model, opt, vec![batch]))
}
