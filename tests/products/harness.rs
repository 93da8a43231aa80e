//! Running a model both ways, and reading the programs that it gave.

use std::cell::RefCell;

use stepscope::prelude::*;

use crate::common::*;

/// Whether products and attention are the library's, or are spelled out.
#[derive(Clone, Copy, PartialEq)]
pub enum Way {
    Ours,
    Spelled,
}

impl Way {
    pub fn matmul<'s>(self, a: &Var<'s>, b: &Var<'s>) -> Var<'s> {
        match self {
            Way::Ours => a.matmul(b),
            Way::Spelled => (a.unsqueeze(-1) * b.unsqueeze(-3)).sum_dim(-2, false),
        }
    }

    pub fn linear<'s>(self, x: &Var<'s>, weight: &Var<'s>) -> Var<'s> {
        match self {
            Way::Ours => x.linear(weight),
            Way::Spelled => (x.unsqueeze(-2) * weight).sum_dim(-1, false),
        }
    }

    pub fn affine<'s>(self, x: &Var<'s>, weight: &Var<'s>, bias: &Var<'s>) -> Var<'s> {
        match self {
            Way::Ours => x.affine(weight, bias),
            Way::Spelled => self.linear(x, weight) + bias,
        }
    }

    pub fn attention<'s>(self, [q, k, v]: [Var<'s>; 3]) -> Var<'s> {
        if self == Way::Ours {
            return q.attention(k, v, Mask::none());
        }
        let groups = q
            .step()
            .arange(q.size(1))
            .floor_divide(q.size(1) / k.size(1));
        let [k, v] = [k, v].map(|shared| shared.index_select(1, &groups));
        let scores = self.matmul(&q, &k.transpose(2, 3)) / (q.size(3) as f64).sqrt();
        self.matmul(&scores.softmax(-1), &v)
    }
}

pub type Model = for<'s> fn(Way, &[Var<'s>]) -> Var<'s>;

pub struct Trial<'a> {
    pub device: &'a Device,
    pub precision: Precision,
    /// Whether a read parts the forward pass from the backward one.
    pub reads: bool,
}

/// The programs that were compiled, as they went into fusion.
pub struct Programs(String);

impl Programs {
    /// Asserts how many works have each of these in their lines.
    #[track_caller]
    pub fn have(&self, counts: &[(&str, usize)]) {
        for (text, count) in counts {
            let lines = self.0.lines().filter(|line| line.contains(text));
            assert_eq!(lines.count(), *count, "of `{text}` in:\n{}", self.0);
        }
    }
}

thread_local!(static TEXT: RefCell<String> = const { RefCell::new(String::new()) });

struct Listener;

impl log::Log for Listener {
    fn enabled(&self, _: &log::Metadata) -> bool {
        true
    }

    fn log(&self, record: &log::Record) {
        if record.target() == "stepscope::compile::rewrite" {
            TEXT.with_borrow_mut(|text| *text += &record.args().to_string());
        }
    }

    fn flush(&self) {}
}

pub fn programs_of<T>(
    device: &Device,
    precision: Precision,
    body: impl FnOnce() -> Result<T>,
) -> Result<(T, Programs)> {
    let _ = log::set_logger(&Listener);
    log::set_max_level(log::LevelFilter::Trace);
    TEXT.take();
    device.set_precision(precision);
    let result = body();
    device.set_precision(Precision::F32);
    Ok((result?, Programs(TEXT.take())))
}

/// The loss, and each operand's gradient.
#[train_step(call)]
fn differentiate(model: Model, way: Way, reads: bool, params: &[Param]) -> Result<Vec<Tensor>> {
    let operands = Vec::from_iter(params.iter().map(|param| step.param(param)));
    let loss = model(way, &operands).tanh().cos().mean();
    if reads {
        loss.item()?;
    }
    let grads = loss.backward();
    let gradients = params.iter().map(|param| grads.of(param).unwrap().detach());
    Ok(gradients.chain([loss.detach()]).collect())
}

impl<'a> Trial<'a> {
    pub fn on(device: &'a Device) -> Self {
        Trial {
            device,
            precision: Precision::F32,
            reads: false,
        }
    }

    pub fn in_bf16(device: &'a Device) -> Self {
        Trial {
            precision: Precision::Bf16,
            ..Trial::on(device)
        }
    }

    /// Checks the model's loss and gradients against those in f64 on the CPU.
    pub fn check(&self, shapes: &[&[usize]], model: Model) -> Result<Programs> {
        let draw =
            |shape: &&[usize]| Tensor::randn(*shape) / (shape[shape.len() - 1] as f64).sqrt();
        let tensors = Vec::from_iter(shapes.iter().map(draw));
        let exact = Vec::from_iter(tensors.iter().map(|x| Param::new(x.to_dtype(DType::F64))));
        let expected = differentiate(model, Way::Spelled, false, &exact)?;
        let params = tensors.iter().map(|x| Ok(Param::new(x.to(self.device)?)));
        let params = params.collect::<Result<Vec<_>>>()?;
        let (actual, programs) = programs_of(self.device, self.precision, || {
            differentiate(model, Way::Ours, self.reads, &params)
        })?;
        let tolerance = if self.precision == Precision::F32 {
            1e-4
        } else {
            3e-2
        };
        for (actual, expected) in actual.iter().zip(&expected) {
            let largest = values(expected)
                .iter()
                .fold(0.0, |most, x| x.abs().max(most));
            let scaled = |x| Vec::from_iter(values(x).iter().map(|x| x / largest));
            assert_close(&scaled(actual), &scaled(expected), tolerance);
        }
        Ok(programs)
    }
}
