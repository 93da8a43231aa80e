//! Ops written outside the crate.

use stepscope::{CudaKernel, prelude::*};

use crate::common::{alone, assert_close, panic_message, values};

/// `sqrt(x² + y²)`, with a gradient that reuses the output. The table of cases checks its derivatives.
pub struct Hypot;

/// Undoes the broadcast of `like`.
fn sum_like<'s>(gradient: Var<'s>, like: &Var) -> Var<'s> {
    let added = gradient.ndim() - like.ndim();
    let stretched = |dim: &usize| *dim < added || like.size(dim - added) == 1;
    let dims = Vec::from_iter((0..gradient.ndim()).filter(stretched));
    gradient.sum_dim(dims, true).reshape(like.shape())
}

impl CustomOp for Hypot {
    fn forward<'s>(&self, inputs: &[Var<'s>]) -> Var<'s> {
        (inputs[0].sqr() + inputs[1].sqr()).sqrt()
    }

    fn backward<'s>(
        &self,
        inputs: &[Var<'s>],
        output: &Var<'s>,
        grad: &Var<'s>,
    ) -> Vec<Option<Var<'s>>> {
        inputs
            .iter()
            .map(|x| Some(sum_like(grad * x / output, x)))
            .collect()
    }
}

/// Changes nothing, and gives the gradients that its function makes of the one it gets.
struct Hook(for<'s> fn(&[Var<'s>], &Var<'s>) -> Vec<Option<Var<'s>>>);

impl CustomOp for Hook {
    fn forward<'s>(&self, inputs: &[Var<'s>]) -> Var<'s> {
        inputs[0].clone()
    }

    fn backward<'s>(
        &self,
        inputs: &[Var<'s>],
        _: &Var<'s>,
        grad: &Var<'s>,
    ) -> Vec<Option<Var<'s>>> {
        self.0(inputs, grad)
    }
}

/// `scale * x³`, as a kernel on a GPU and as plain Rust on the CPU.
struct Cube {
    scale: f32,
}

const SOURCE: &str = "
    __global__ void cube(const float* x, float* y, long long count, double scale) {
        long long i = (long long)blockIdx.x * blockDim.x + threadIdx.x;
        if (i < count) y[i] = float(scale) * x[i] * x[i] * x[i];
    }

    template <class T>
    __global__ void cube_grad(const T* x, const T* dy, T* dx, long long count, double scale) {
        for (long long i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) {
            dx[i] = 3 * T(scale) * x[i] * x[i] * dy[i];
        }
    }";

impl Cube {
    fn launch<'s>(&self, kernel: CudaKernel, inputs: &[&Var<'s>]) -> Var<'s> {
        let (shape, count) = (inputs[0].shape(), inputs[0].numel());
        assert!(
            inputs
                .iter()
                .all(|x| (x.shape(), x.dtype()) == (shape, DType::F32))
        );
        // SAFETY: each value holds `count` floats, and each kernel sets every one of its output's.
        unsafe {
            kernel
                .argument(count)
                .argument(self.scale)
                .launch(inputs, shape, DType::F32)
        }
    }
}

impl CustomOp for Cube {
    fn forward<'s>(&self, inputs: &[Var<'s>]) -> Var<'s> {
        let x = &inputs[0];
        if x.step().device().is_cuda() {
            return self.launch(CudaKernel::new(SOURCE, "cube"), &[x]);
        }
        Var::on_host(inputs, x.shape(), |inputs: &mut [Vec<f32>], y| {
            y.iter_mut()
                .zip(&inputs[0])
                .for_each(|(y, x)| *y = self.scale * x * x * x);
        })
    }

    fn backward<'s>(
        &self,
        inputs: &[Var<'s>],
        _: &Var<'s>,
        grad: &Var<'s>,
    ) -> Vec<Option<Var<'s>>> {
        let x = &inputs[0];
        if x.step().device().is_cuda() {
            let kernel = CudaKernel::new(SOURCE, "cube_grad<float>").grid([2, 1, 1], 64);
            return vec![Some(self.launch(kernel, &[x, grad]))];
        }
        vec![Some(Var::on_host(
            &[x, grad],
            x.shape(),
            |inputs: &mut [Vec<f32>], dx| {
                for (dx, (x, dy)) in dx.iter_mut().zip(inputs[0].iter().zip(&inputs[1])) {
                    *dx = 3.0 * self.scale * x * x * dy;
                }
            },
        ))]
    }
}

#[train_step]
fn fit(
    model: &(nn::Linear, nn::Linear),
    cube: for<'s> fn(&Var<'s>) -> Var<'s>,
    x: &Tensor,
) -> Result<()> {
    let mut opt = Sgd::new(model, 0.1);
    // Enough steps for a GPU to replay the last ones.
    for _ in 0..8 {
        let hidden = model.0.forward(&step.input(x));
        let loss = model
            .1
            .forward(&(cube(&cube(&hidden).tanh()) + hidden))
            .mse(1.0);
        opt.step(loss.backward())?;
    }
    Ok(())
}

fn own_kernels_train_as_the_composed_op_does(device: &Device) -> Result<()> {
    let (own, x) = (
        (nn::Linear::new(5, 37), nn::Linear::new(37, 1)),
        Tensor::randn([9, 5]),
    );
    own.to(device)?;
    let (composed, before) = (own.deep_copy(), crate::common::weights(&own));
    fit(&own, |x| Cube { scale: 0.5 }.apply(&[x]), &x)?;
    fit(&composed, |x| x.pow(3) * 0.5, &x)?;
    assert_close(
        &crate::common::weights(&own),
        &crate::common::weights(&composed),
        1e-4,
    );
    assert_ne!(crate::common::weights(&own), before);
    Ok(())
}

#[train_step]
fn a_gradient_need_not_be_linear_and_may_read(device: &Device) -> Result<()> {
    let w = Param::new(Tensor::from_vec(vec![3.0_f32, 4.0], [2]).to(device)?);
    let clip = Hook(|_, grad| vec![Some(grad / grad.norm().item().unwrap()), None]);
    let x = step.param(&w);
    let loss = (clip.apply(&[&x, &x.exp()]).sqr() + &x * 10).sum();
    assert_close(
        &values(&loss.backward().of(&w).unwrap().detach()),
        &[10.6, 10.8],
        1e-6,
    );
    Ok(())
}

on_both_devices!(
    own_kernels_train_as_the_composed_op_does,
    a_gradient_need_not_be_linear_and_may_read
);

#[test]
fn backward_can_keep_an_input_that_was_dropped_for_recomputation() -> Result<()> {
    thread_local!(static KEPT: std::cell::RefCell<Option<Tensor>> = const { std::cell::RefCell::new(None) });
    #[train_step]
    fn train(w: &Param) -> Result<()> {
        let keep = Hook(|inputs, grad| {
            KEPT.set(Some(inputs[1].detach()));
            vec![Some(grad.clone()), None]
        });
        let x = step.param(w);
        let loss = step.checkpoint(|| {
            let doubled = &x * 2;
            keep.apply(&[&doubled + 1, doubled]).sum()
        });
        loss.item()?;
        assert_eq!(loss.backward().len(), 1);
        Ok(())
    }
    let _alone = alone();
    train(&Param::new(Tensor::ones([3])))?;
    assert_eq!(values(&KEPT.take().unwrap()), [2.0; 3]);
    Ok(())
}

struct HidesWeights(Param);

impl CustomOp for HidesWeights {
    fn forward<'s>(&self, inputs: &[Var<'s>]) -> Var<'s> {
        &inputs[0] * &self.0
    }

    fn backward<'s>(&self, _: &[Var<'s>], _: &Var<'s>, grad: &Var<'s>) -> Vec<Option<Var<'s>>> {
        vec![Some(grad * &self.0)]
    }
}

#[test]
#[train_step]
fn no_gradient_is_lost_in_silence() {
    let _alone = alone();
    let x = step.watch(Tensor::ones([2, 3]));
    let slope = |y: Var| drop(y.sum().grad(&x));
    let cube = || Cube { scale: 1.0 };
    for (message, expected) in [
        (
            panic_message(|| HidesWeights(Param::new(Tensor::ones([3]))).apply(&[&x])),
            "Pass each parameter as an input",
        ),
        (
            panic_message(|| slope(cube().forward(std::slice::from_ref(&x)))),
            "has no gradient",
        ),
        (
            panic_message(|| slope(cube().apply(&[&x]).sum().grad(&x))),
            "has no gradient",
        ),
        (
            panic_message(|| slope(Hook(|_, _| vec![]).apply(&[&x]))),
            "0 gradients for 1 inputs",
        ),
        (
            panic_message(|| slope(Hook(|_, grad| vec![Some(grad.t())]).apply(&[&x]))),
            "[3, 2] for input 0, of shape [2, 3]",
        ),
    ] {
        assert!(
            message.contains(expected) && message.contains(file!()),
            "{message}"
        );
    }
}

#[test]
fn a_failed_read_fails_the_step() {
    #[eval_step]
    fn run(x: &Tensor) -> Result<Tensor> {
        let picked = step.input(x).index_select(0, step.arange(1) + 5);
        Ok(Var::on_host::<f32>(&[picked], [], |_, _| unreachable!()).detach())
    }
    let _alone = alone();
    assert_eq!(
        run(&Tensor::ones([2])).unwrap_err().kind(),
        ErrorKind::BadIndex
    );
}

#[test]
fn a_cuda_kernel_is_an_error_on_the_cpu() -> Result<()> {
    let _alone = alone();
    let kernel = CudaKernel::new(SOURCE, "cube").argument(1).argument(1.0);
    // SAFETY: both hold one float.
    let cubed: Tensor = unsafe { kernel.launch(&[Tensor::scalar(2.0)], [], DType::F32) };
    assert!(
        cubed
            .item()
            .unwrap_err()
            .to_string()
            .contains("`cube` cannot run on the CPU")
    );
    assert_eq!(Tensor::scalar(2.0).pow(3).item()?, 8.0);
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_source_that_does_not_compile_is_an_error() -> Result<()> {
    let _alone = alone();
    let x = Tensor::scalar(2.0).to(&Device::cuda(0)?)?;
    let kernel = CudaKernel::new("__global__ void broken(float*, float*) { oops; }", "broken");
    // SAFETY: it never runs.
    let result: Tensor = unsafe { kernel.launch(&[&x], [], DType::F32) };
    assert!(result.item().unwrap_err().to_string().contains("oops"));
    assert_eq!(x.pow(3).item()?, 8.0);
    Ok(())
}
