//! A user's program, which `.ci/steps/60-package` builds outside the checkout.

use stepscope::prelude::*;

#[derive(Module)]
struct Line {
    layer: nn::Linear,
}

#[train_step]
fn fit(model: &Line, x: &Tensor, y: &Tensor) -> Result<()> {
    let mut opt = Sgd::new(model, 0.1);
    for _ in 0..200 {
        opt.step(model.layer.forward(&step.input(x)).mse(y).backward())?;
    }
    Ok(())
}

fn main() -> Result<()> {
    Device::cpu().seed(0);
    let line = || Line {
        layer: nn::Linear::new(2, 1),
    };
    let columns = ndarray::array![[0.0_f32, 1.0, -1.0, 2.0], [1.0, 0.0, -1.0, -2.0]];
    let x = Tensor::from(columns.t());
    assert_eq!(x.to_ndarray::<f32>()?, columns.t().into_dyn());

    let (trained, loaded) = (line(), line());
    let y = Tensor::from(ndarray::array![[-2.0_f32], [3.0], [2.0], [11.0]]);
    fit(&trained, &x, &y)?;
    trained.save("line.safetensors")?;
    loaded.load("line.safetensors")?;
    let weight = loaded.layer.weight.snapshot().to_ndarray::<f32>()?;
    let error = (weight[[0, 0]] - 2.0).abs() + (weight[[0, 1]] + 3.0).abs();
    assert!(error < 1e-3, "{weight}");
    println!("learned {weight}");
    Ok(())
}
