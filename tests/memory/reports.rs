//! The HTML report and the snapshot, read by a browser and by PyTorch.

use std::{fs, path::Path, process::Command};

use stepscope::prelude::*;

use crate::{
    common,
    models::{Style, Trainer, batch, start_afresh},
};

on_both_devices!(
    a_report_stands_alone_and_keeps_names_as_text,
    a_report_does_not_grow_with_the_steps
);

const MARKUP: &str = "</td><img src=x onerror=\"document.title='run'\">&amp;";

/// A module whose parameter has markup for a name.
struct Named(Param);

impl Module for Named {
    fn visit(&self, visitor: &mut nn::Visitor) {
        visitor.child(MARKUP, &self.0);
    }
}

/// Trains with a leak and one long batch, and calls `save` while all is alive.
fn after_training<T>(device: &Device, save: impl FnOnce() -> Result<T>) -> Result<T> {
    start_afresh(device)?;
    let named = Named(Param::new(Tensor::zeros([5000]).to(device)?));
    named.named_params();
    let (mut trainer, mut kept) = (Trainer::new(device, 2)?, Vec::new());
    for length in [4, 4, 4, 4, 4, 4, 24, 4, 4, 4] {
        trainer.train(&batch(4, length, 0), Style::KeepsLogits)?;
        kept.push(trainer.kept.take());
    }
    save()
}

fn report(device: &Device) -> Result<String> {
    let folder = tempfile::tempdir()?;
    device.save_memory_report(folder.path().join("report.html"))?;
    Ok(fs::read_to_string(folder.path().join("report.html"))?)
}

fn a_report_stands_alone_and_keeps_names_as_text(device: &Device) -> Result<()> {
    let page = after_training(device, || report(device))?;
    for part in [
        "Over 10 steps",
        "step 7, ",
        "keeps tensors",
        "longer batch",
        "layer.forward(&amp;x, Mask::causal())",
        "&lt;img src=x",
    ] {
        assert!(page.contains(part), "no {part:?}");
    }
    for part in ["<img", "http", "href", "NaN", "url("] {
        assert!(!page.contains(part), "{part:?}");
    }
    device.close()?;
    assert!(report(device)?.contains("No step has run"));
    let error = device
        .save_memory_report("no/such/folder/report.html")
        .unwrap_err();
    assert!(error.kind() == ErrorKind::Io && error.to_string().contains("no/such/folder"));
    Ok(())
}

fn a_report_does_not_grow_with_the_steps(device: &Device) -> Result<()> {
    #[eval_step]
    fn run(scale: &Param, length: usize) -> Result<f32> {
        (step.rand([length]) * scale).softmax(0).sum().item()
    }
    start_afresh(device)?;
    let scale = Param::new(Tensor::ones([1]).to(device)?);
    for number in 1..=2100 {
        run(&scale, if number == 1001 { 1 << 16 } else { 1 })?;
    }
    let page = report(device)?;
    let columns = Vec::from_iter(page.split(r#"class="column""#).skip(1));
    assert_eq!(columns.len(), 2100_usize.div_ceil(8));
    let is_tall = |column: &&&str| {
        let peak = column
            .lines()
            .find_map(|line| line.strip_prefix("live at the peak "));
        let kibibytes = peak.and_then(|peak| peak.strip_suffix(" KiB")?.parse::<f64>().ok());
        kibibytes >= Some(256.0)
    };
    let tall = Vec::from_iter(columns.iter().filter(is_tall));
    assert!(
        matches!(tall[..], [column] if column.contains("steps 1001 to 1008")),
        "{tall:?}"
    );
    Ok(())
}

fn check_with(script: &str, file: &Path, arguments: &[&str]) {
    let python = std::env::var("PYTHON").unwrap_or("python3".into());
    let script = Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("tests/memory")
        .join(script);
    assert!(
        Command::new(python)
            .arg(script)
            .arg(file)
            .args(arguments)
            .status()
            .unwrap()
            .success()
    );
}

#[test]
#[ignore = "needs Chromium, and Playwright for Python"]
fn a_browser_shows_source_lines_on_hover() -> Result<()> {
    let (_alone, device, folder) = (common::alone(), Device::cpu(), tempfile::tempdir()?);
    let path = folder.path().join("report.html");
    after_training(&device, || device.save_memory_report(&path))?;
    check_with("browse_report.py", &path, &[MARKUP]);
    Ok(())
}

#[test]
#[ignore = "needs PyTorch"]
fn pytorch_reads_the_snapshot() -> Result<()> {
    let (_alone, device, folder) = (common::alone(), Device::cpu(), tempfile::tempdir()?);
    let path = folder.path().join("snapshot.pickle");
    after_training(&device, || {
        // The traced step's arena is still there at first, and then it is gone.
        for _ in 0..2 {
            device.save_memory_snapshot(&path)?;
            let memory = device.memory();
            let activations = device
                .plan(|| Trainer::new(&device, 2)?.train(&batch(4, 24, 0), Style::KeepsLogits))?
                .activations;
            let figures =
                [memory.allocated, memory.reserved, activations].map(|bytes| bytes.to_string());
            check_with(
                "read_snapshot.py",
                &path,
                &figures.each_ref().map(String::as_str),
            );
            device.empty_cache();
        }
        Ok(())
    })
}
