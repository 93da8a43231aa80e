//! A stand-in for a docking program: another process that wants the whole GPU.

use std::process::Command;

use stepscope::prelude::*;

use crate::common::Outcome;

/// What it takes where there is no card to fill.
const HOST_BYTES: usize = 64 << 20;

/// What the other process found, in bytes.
pub struct Visit {
    /// What was free on the card beside its own context. The CPU has no card.
    pub free: Option<u64>,
    pub taken: u64,
}

/// Runs this program again as the other process, and waits for it.
pub fn run(device: Option<&str>) -> Outcome<Visit> {
    let mut command = Command::new(std::env::current_exe()?);
    command
        .arg("--dock")
        .args(device.map(|name| format!("--device={name}")));
    let output = command
        .output()
        .map_err(|cause| format!("cannot start the docking process: {cause}"))?;
    if !output.status.success() {
        let complaint = String::from_utf8_lossy(&output.stderr);
        let complaint = complaint.trim().trim_start_matches("error: ");
        return Err(format!(
            "the docking process failed ({}): {complaint}",
            output.status
        )
        .into());
    }
    let report: serde_json::Value = serde_json::from_slice(&output.stdout)?;
    let taken = report["taken"]
        .as_u64()
        .ok_or("the docking process gave no report")?;
    Ok(Visit {
        free: report["free"].as_u64(),
        taken,
    })
}

/// The other process: fills the card with ever smaller blocks, until not even a page fits.
pub fn take_the_card(device: &Device) -> Outcome<()> {
    let free = device
        .is_cuda()
        .then(|| device.available_memory())
        .transpose()?;
    if free.is_none() {
        device.set_memory_limit(Some(HOST_BYTES));
    }
    let one = Tensor::ones([1]).to(device)?;
    let (mut blocks, mut bytes) = (Vec::new(), 1 << 30);
    while bytes >= 1 << 20 {
        match one.expand([bytes / size_of::<f32>()]).to(device) {
            Ok(block) => blocks.push(block),
            Err(error) if error.kind() == ErrorKind::OutOfMemory => bytes /= 2,
            Err(error) => return Err(error.into()),
        }
    }
    device.synchronize()?;
    println!(
        "{}",
        serde_json::json!({ "free": free, "taken": device.memory().allocated })
    );
    Ok(())
}
