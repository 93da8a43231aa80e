//! ViT-B/16, with a bf16 residual stream.

use stepscope::{nn::Layer, prelude::*};

use crate::job::{Job, Setup, pictures};

const PATCH: usize = 16;

#[derive(Module)]
struct Vit {
    patches: nn::Conv2d,
    class: Param,
    positions: Param,
    blocks: Vec<nn::TransformerEncoderLayer>,
    norm: nn::LayerNorm,
    head: nn::Linear,
}

impl Layer for Vit {
    fn forward<'s>(&self, x: &Var<'s>) -> Var<'s> {
        let tokens = self.patches.forward(x).flatten_from(2).transpose(1, 2);
        let class = x
            .step()
            .param(&self.class)
            .expand([x.size(0), 1, tokens.size(2)]);
        // Adding f32 parameters makes an f32 sum, which the whole stream would follow.
        let mut x = (Var::cat(&[class, tokens], 1) + &self.positions).to_dtype(DType::Bf16);
        for block in &self.blocks {
            x = block.forward(&x, Mask::none());
        }
        assert_eq!(x.dtype(), DType::Bf16, "the stream must match PyTorch's");
        self.head.forward(&self.norm.forward(&x).select(1, 0))
    }
}

pub fn job(setup: &Setup) -> Result<Job> {
    let (rows, side, width) = setup.pick((128, 224, 768), (4, 32, 64));
    let block = |_| {
        nn::TransformerEncoderLayer::new(width, width / 64, 4 * width)
            .dropout(0.0)
            .norm_first()
            .gelu()
    };
    let tokens = usize::pow(side / PATCH, 2) + 1;
    let model = Vit {
        patches: nn::Conv2d::new(3, width, PATCH).stride(PATCH),
        class: Param::new(nn::init::normal([1, 1, width], 1e-6)),
        positions: Param::new(nn::init::normal([1, tokens, width], 0.02)),
        blocks: (0..setup.depth(12)).map(block).collect(),
        norm: nn::LayerNorm::new(width),
        head: nn::Linear::new(width, 1000),
    };
    model.to(&setup.device)?;
    let opt = AdamW::new(&model, 1e-4);
    let batch = pictures(&setup.device, rows, side)?;
    Ok(Job::classifying(model, opt, vec![batch]))
}
