//! A residual network with two blocks.

use stepscope::prelude::*;

use crate::images::CLASSES;

const WIDTH: usize = 24;

/// A convolution and its batch norm, whose shift makes a bias needless.
fn normed_conv(inputs: usize, outputs: usize, kernel: usize, stride: usize) -> nn::Sequential {
    let conv = nn::Conv2d::new(inputs, outputs, kernel)
        .stride(stride)
        .padding(kernel / 2);
    nn::Sequential::new()
        .with(conv.without_bias())
        .with(nn::BatchNorm::new(outputs))
}

#[derive(Module)]
struct Block {
    first: nn::Sequential,
    second: nn::Sequential,
    /// Present if the block changes the shape.
    downsample: Option<nn::Sequential>,
}

impl Block {
    fn new(inputs: usize, outputs: usize, stride: usize) -> Self {
        let reshapes = inputs != outputs || stride != 1;
        Block {
            first: normed_conv(inputs, outputs, 3, stride),
            second: normed_conv(outputs, outputs, 3, 1),
            downsample: reshapes.then(|| normed_conv(inputs, outputs, 1, stride)),
        }
    }
}

impl nn::Layer for Block {
    fn forward<'s>(&self, x: &Var<'s>) -> Var<'s> {
        let change = self.second.forward(&self.first.forward(x).relu());
        let shortcut = self.downsample.as_ref().map(|layer| layer.forward(x));
        (change + shortcut.as_ref().unwrap_or(x)).relu()
    }
}

#[derive(Module)]
pub struct ResNet {
    layers: nn::Sequential,
    /// Pixels are divided by this. As a buffer, it is saved and moved with the weights.
    brightest: Buffer,
}

impl ResNet {
    pub fn new(brightest: f32) -> Self {
        let layers = nn::Sequential::new()
            .with(normed_conv(1, WIDTH, 3, 1))
            .with_fn(|x| x.relu())
            .with(Block::new(WIDTH, WIDTH, 1))
            .with(Block::new(WIDTH, 2 * WIDTH, 2))
            .with_fn(|x| x.adaptive_avg_pool2d(1).flatten_from(1))
            .with(nn::Linear::new(2 * WIDTH, CLASSES));
        ResNet {
            layers,
            brightest: Buffer::new(Tensor::scalar(brightest)),
        }
    }

    /// From `[batch, 1, side, side]` to each digit's logit.
    pub fn forward<'s>(&self, images: &Var<'s>) -> Var<'s> {
        self.layers.forward(&(images / &self.brightest))
    }
}
