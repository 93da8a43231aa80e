//! Closing a device gives everything back, or says who is in the way.

use std::process::Command;

use stepscope::{Memory, prelude::*};

use crate::{
    common,
    models::{Style, Trainer, batch, start_afresh},
};

on_both_devices!(
    a_closed_device_holds_nothing_and_opens_again,
    closing_lists_what_is_alive_and_changes_nothing
);

/// Long enough for a GPU to replay the step.
fn round(device: &Device) -> Result<Vec<u64>> {
    let mut trainer = Trainer::new(device, 1)?;
    (0..5).try_for_each(|salt| trainer.train(&batch(2, 8, salt), Style::Plain))?;
    trainer.bits()
}

fn a_closed_device_holds_nothing_and_opens_again(device: &Device) -> Result<()> {
    start_afresh(device)?;
    let first = round(device)?;
    for _ in 0..2 {
        assert!(device.memory().reserved > 0);
        device.close()?;
        device.close()?;
        assert_eq!(device.memory(), Memory::default());
        assert!(round(device)? == first);
    }
    Ok(())
}

fn closing_lists_what_is_alive_and_changes_nothing(device: &Device) -> Result<()> {
    start_afresh(device)?;
    let (line, forgotten) = (line!(), Tensor::full([300], 2).to(device)?);
    let mut trainer = Trainer::new(device, 1)?;
    let message = device.close().unwrap_err().to_string();
    for part in [&format!("{}:{line}:", file!()), "layers.0.linear1.weight"] {
        assert!(message.contains(part), "no {part:?} in:\n{message}");
    }
    assert_eq!(forgotten.sum().item()?, 600.0);
    assert!(trainer.loss(&batch(2, 4, 0), Style::Plain)?.is_finite());
    drop((forgotten, trainer));
    device.close()
}

fn card_mib() -> u64 {
    let query = [
        "--query-gpu=memory.used",
        "--format=csv,noheader,nounits",
        "--id=0",
    ];
    let output = Command::new("nvidia-smi").args(query).output().unwrap();
    String::from_utf8_lossy(&output.stdout)
        .trim()
        .parse()
        .unwrap()
}

#[test]
#[ignore = "needs a GPU that nothing else uses"]
fn the_gpu_is_free_after_each_of_ten_rounds() -> Result<()> {
    let _alone = common::alone();
    let device = Device::cuda(0)?;
    start_afresh(&device)?;
    let before = card_mib();
    device.set_precision(Precision::Bf16);
    for number in 1..=10 {
        round(&device)?;
        assert!(card_mib() > before + 100, "an open device holds a context");
        device.close()?;
        let after = card_mib();
        assert!(
            after <= before + 8,
            "round {number} left {after} MiB in use, from {before}"
        );
    }
    device.set_precision(Precision::F32);
    Ok(())
}
