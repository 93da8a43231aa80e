//! `Device` as a handle.

use stepscope::prelude::*;

on_both_devices!(
    two_handles_share_all_state,
    a_seed_repeats_weights_and_dropout
);

#[test]
fn a_missing_gpu_is_an_error() {
    assert_eq!(
        Device::cuda(4096).unwrap_err().kind(),
        ErrorKind::Unavailable
    );
}

fn two_handles_share_all_state(device: &Device) -> Result<()> {
    const BYTES: usize = 4 << 20;
    let other: Device = device.to_string().parse()?;
    let before: usize = other.memory().allocated;
    let held = Tensor::zeros([BYTES / 4]).to(device)?;
    assert_eq!(other.memory().allocated, before + BYTES);
    assert!(other.holders().to_string().contains(file!()));
    assert!(other.close().is_err());
    drop(held);
    assert!(other.memory().peak_allocated >= before + BYTES);
    other.empty_cache();
    other.reset_peak();
    let memory = device.memory();
    assert_eq!(
        (memory.peak_allocated, memory.peak_reserved),
        (before, memory.reserved)
    );
    assert!(memory.to_string().lines().count() > 2);

    other.set_memory_limit(Some(memory.reserved + BYTES));
    let refused = Tensor::zeros([16 * BYTES]).to(device).map(drop);
    other.set_memory_limit(None);
    assert_eq!(refused.unwrap_err().kind(), ErrorKind::OutOfMemory);
    Ok(())
}

#[train_step]
fn draw(device: &Device, seed: u64) -> Result<Vec<Vec<f32>>> {
    device.seed(seed);
    let (layer, mut outputs) = (nn::Linear::new(2, 16), Vec::new());
    layer.to(device)?;
    for _ in 0..2 {
        outputs.push(layer.forward(&step.randn([2])).dropout(0.5).to_vec()?);
    }
    Ok(outputs)
}

fn a_seed_repeats_weights_and_dropout(device: &Device) -> Result<()> {
    let first = draw(device, 1)?;
    assert_ne!(first[0], first[1]);
    assert_ne!(first, draw(device, 2)?);
    assert_eq!(first, draw(device, 1)?);
    Ok(())
}
