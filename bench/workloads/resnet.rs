//! ResNet-18, and ResNet-50 with the stride in each block's second convolution.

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
struct Block {
    layers: Vec<nn::Sequential>,
    shortcut: Option<nn::Sequential>,
}

impl Layer for Block {
    fn forward<'s>(&self, x: &Var<'s>) -> Var<'s> {
        let first = self.layers[0].forward(x);
        let y = (self.layers[1..].iter()).fold(first, |y, layer| layer.forward(&y.relu()));
        let shortcut = self.shortcut.as_ref().map(|layer| layer.forward(x));
        (y + shortcut.as_ref().unwrap_or(x)).relu()
    }
}

pub struct Design {
    depths: [usize; 4],
    has_bottlenecks: bool,
    rows: usize,
    /// How many batches it takes in turn, each with pictures of another size.
    sizes: usize,
}

pub const RESNET_18: Design = Design {
    depths: [2; 4],
    has_bottlenecks: false,
    rows: 8,
    sizes: 1,
};

pub const RESNET_50: Design = Design {
    depths: [3, 4, 6, 3],
    has_bottlenecks: true,
    rows: 128,
    sizes: 1,
};

pub const RESNET_50_OF_64: Design = Design {
    rows: 64,
    ..RESNET_50
};

pub const RESNET_50_RAGGED: Design = Design {
    sizes: 30,
    ..RESNET_50_OF_64
};

pub fn job(setup: &Setup, design: Design) -> Result<Job> {
    let (rows, side, base) = setup.pick((design.rows, 224, 64), (4, 32, 8));
    let mut model = nn::Sequential::new()
        .with(normed_conv(3, base, 7, 2))
        .with_fn(|x| x.relu().max_pool2d(Pool::new(3).stride(2).padding(1)));
    let mut inputs = base;
    for (stage, blocks) in design.depths.into_iter().enumerate() {
        let width = base << stage;
        let outputs = if design.has_bottlenecks {
            4 * width
        } else {
            width
        };
        for block in 0..setup.depth(blocks) {
            let stride = if block == 0 && stage > 0 { 2 } else { 1 };
            let layers = match design.has_bottlenecks {
                true => vec![
                    normed_conv(inputs, width, 1, 1),
                    normed_conv(width, width, 3, stride),
                    normed_conv(width, outputs, 1, 1),
                ],
                false => vec![
                    normed_conv(inputs, width, 3, stride),
                    normed_conv(width, width, 3, 1),
                ],
            };
            let shortcut = (inputs != outputs).then(|| normed_conv(inputs, outputs, 1, stride));
            (model, inputs) = (model.with(Block { layers, shortcut }), outputs);
        }
    }
    let model = model
        .with_fn(|x| x.adaptive_avg_pool2d(1).flatten_from(1))
        .with(nn::Linear::new(inputs, 1000));
    model.to(&setup.device)?;
    let opt = Sgd::new(&model, 0.01).momentum(0.9).weight_decay(1e-4);
    let batches = (0..setup.pick(design.sizes, 1))
        .map(|turn| pictures(&setup.device, rows, side + turn * 37 % 96));
    Ok(Job::classifying(
        model,
        opt,
        batches.collect::<Result<_>>()?,
    ))
}
