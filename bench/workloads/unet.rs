//! A diffusion model's UNet, which learns the noise that was added to a picture.

use stepscope::prelude::*;

use crate::job::{Job, Setup};

const GROUPS: usize = 32;
const NOISE_LEVELS: usize = 1000;
/// Each level's width, as a multiple of the first's.
const WIDTHS: [usize; 4] = [1, 2, 2, 2];
const ATTENDING_LEVEL: usize = 2;

fn conv3(inputs: usize, outputs: usize) -> nn::Conv2d {
    nn::Conv2d::new(inputs, outputs, 3).padding(1)
}

#[derive(Module)]
struct Block {
    first_norm: nn::GroupNorm,
    first: nn::Conv2d,
    time: nn::Linear,
    second_norm: nn::GroupNorm,
    second: nn::Conv2d,
    shortcut: Option<nn::Conv2d>,
    attention: Option<(nn::GroupNorm, nn::MultiheadAttention)>,
}

impl Block {
    fn new(inputs: usize, outputs: usize, time: usize, attends: bool) -> Self {
        let norm = |channels| nn::GroupNorm::new(GROUPS, channels);
        Block {
            first_norm: norm(inputs),
            first: conv3(inputs, outputs),
            time: nn::Linear::new(time, outputs),
            second_norm: norm(outputs),
            second: conv3(outputs, outputs),
            shortcut: (inputs != outputs).then(|| nn::Conv2d::new(inputs, outputs, 1)),
            attention: attends.then(|| {
                (
                    norm(outputs),
                    nn::MultiheadAttention::new(outputs, outputs / 64),
                )
            }),
        }
    }

    fn forward<'s>(&self, x: &Var<'s>, time: &Var<'s>) -> Var<'s> {
        let h = self.first.forward(&self.first_norm.forward(x).silu());
        let h = h + self.time.forward(time).unsqueeze(-1).unsqueeze(-1);
        let h = self
            .second
            .forward(&self.second_norm.forward(&h).silu().dropout(0.1));
        let shortcut = self.shortcut.as_ref().map(|conv| conv.forward(x));
        let h = h + shortcut.as_ref().unwrap_or(x);
        let Some((norm, attention)) = &self.attention else {
            return h;
        };
        let tokens = norm.forward(&h).flatten_from(2).transpose(1, 2);
        let mixed = attention.forward(&tokens, Mask::none());
        &h + mixed.transpose(1, 2).reshape(h.shape())
    }
}

#[derive(Module)]
struct Level {
    blocks: Vec<Block>,
    resample: Option<nn::Conv2d>,
}

#[derive(Module)]
struct Unet {
    frequencies: Buffer,
    time: nn::Sequential,
    stem: nn::Conv2d,
    down: Vec<Level>,
    middle: Vec<Block>,
    up: Vec<Level>,
    head: nn::Sequential,
}

impl Unet {
    fn new(base: usize, depth: usize) -> Self {
        let (time, widths) = (4 * base, WIDTHS.map(|multiple| multiple * base));
        let (mut inputs, mut skips, mut down, mut up) = (base, vec![base], vec![], vec![]);
        for (level, width) in widths.into_iter().enumerate() {
            let mut blocks = vec![];
            for _ in 0..depth {
                blocks.push(Block::new(inputs, width, time, level == ATTENDING_LEVEL));
                inputs = width;
                skips.push(width);
            }
            let resample = (level + 1 < widths.len()).then(|| conv3(width, width).stride(2));
            skips.extend(resample.is_some().then_some(width));
            down.push(Level { blocks, resample });
        }
        let middle = [true, false].map(|attends| Block::new(inputs, inputs, time, attends));
        for (level, width) in widths.into_iter().enumerate().rev() {
            let mut blocks = vec![];
            for skip in skips.drain(skips.len() - depth - 1..).rev() {
                blocks.push(Block::new(
                    inputs + skip,
                    width,
                    time,
                    level == ATTENDING_LEVEL,
                ));
                inputs = width;
            }
            let resample = (level > 0).then(|| conv3(width, width));
            up.push(Level { blocks, resample });
        }
        let decay = -(10_000_f32.ln()) / (base / 2) as f32;
        Unet {
            frequencies: Buffer::new((Tensor::arange(base / 2).to_dtype(DType::F32) * decay).exp()),
            time: nn::Sequential::new()
                .with(nn::Linear::new(base, time))
                .with_fn(|x| x.silu())
                .with(nn::Linear::new(time, time))
                .with_fn(|x| x.silu()),
            stem: conv3(3, base),
            down,
            middle: middle.into(),
            up,
            head: nn::Sequential::new()
                .with(nn::GroupNorm::new(GROUPS, base))
                .with_fn(|x| x.silu())
                .with(conv3(base, 3)),
        }
    }

    fn forward<'s>(&self, x: &Var<'s>, noise_levels: &Var<'s>) -> Var<'s> {
        let angles = noise_levels.to_dtype(DType::F32).unsqueeze(1) * &self.frequencies;
        let time = self
            .time
            .forward(&Var::cat(&[angles.sin(), angles.cos()], 1));
        let mut h = self.stem.forward(x);
        let mut skips = vec![h.clone()];
        for level in &self.down {
            for block in &level.blocks {
                h = block.forward(&h, &time);
                skips.push(h.clone());
            }
            if let Some(conv) = &level.resample {
                h = conv.forward(&h);
                skips.push(h.clone());
            }
        }
        for block in &self.middle {
            h = block.forward(&h, &time);
        }
        for level in &self.up {
            for block in &level.blocks {
                let skip = skips.pop().expect("the way down left one for each block");
                h = block.forward(&Var::cat(&[h, skip], 1), &time);
            }
            if let Some(conv) = &level.resample {
                let doubled = [2 * h.size(2), 2 * h.size(3)];
                h = conv.forward(&h.interpolate(doubled, Interpolation::Nearest));
            }
        }
        self.head.forward(&h)
    }
}

/// `signal` is the share of a picture's variance that is left at each level of noise.
#[train_step]
fn train(model: &Unet, opt: &mut AdamW, pictures: &Tensor, signal: &Tensor) -> Result<Tensor> {
    let x = step.input(pictures);
    let levels = step.randint(0..NOISE_LEVELS as i64, [x.size(0)]);
    let noise = x.randn_like();
    let share = step
        .input(signal)
        .index_select(0, &levels)
        .reshape([-1, 1, 1, 1]);
    let noisy = share.sqrt() * x + (1.0 - share).sqrt() * &noise;
    let loss = model.forward(&noisy, &levels).mse(&noise);
    opt.step(loss.backward())?;
    Ok(loss.detach())
}

pub fn job(setup: &Setup) -> Result<Job> {
    let (rows, side, base, depth) = setup.pick((64, 64, 128, 2), (2, 8, 32, 1));
    let model = Unet::new(base, setup.depth(depth));
    model.to(&setup.device)?;
    let mut opt = AdamW::new(&model, 2e-4).clip_norm(1.0);
    let slope = (0.02 - 1e-4) / (NOISE_LEVELS - 1) as f32;
    let added = Tensor::arange(NOISE_LEVELS).to_dtype(DType::F32) * slope + 1e-4;
    let signal = (1.0 - added).cumprod(0).to(&setup.device)?;
    let pictures = Tensor::randn([rows, 3, side, side]).to(&setup.device)?;
    Ok(Job::training(model, move |model, _| {
        train(model, &mut opt, &pictures, &signal)
    }))
}
