//! `transformer --checkpoint`.

#![cfg(unix)]

use std::{
    fs,
    io::{BufRead, BufReader},
    process::{Command, Stdio},
    thread::sleep,
    time::Duration,
};

use stepscope::prelude::*;

use crate::{
    common::example::{example, refusal, results},
    support::folder,
};

fn interrupt_kill_and_resume(device: &str) -> Result<()> {
    let (folder, program) = (folder(), example("transformer"));
    let path = |name| folder.path().join(name);
    fs::write(
        path("text"),
        "the quick brown fox\njumps over the lazy dog\n".repeat(20),
    )?;
    // A GPU needs more steps to be caught in the middle of them.
    let steps = if device == "cpu" { 260 } else { 3000 };
    let command = |checkpoint: &str| {
        let mut command = Command::new(program.get_program());
        let flags = format!("--device {device} --data text --steps {steps} --batch 1 --json");
        command
            .current_dir(&folder)
            .args(flags.split(' '))
            .args(["--checkpoint", checkpoint]);
        command
    };
    let whole = results(&command("whole").output()?);

    for signal in ["-INT", "-KILL"] {
        let mut child = command("stopped").stdout(Stdio::piped()).spawn()?;
        let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
        assert!(lines.any(|line| line.unwrap().starts_with("step ")));
        sleep(Duration::from_millis(5));
        Command::new("sh")
            .args(["-c", &format!("kill {signal} {}", child.id())])
            .status()?;
        let status = child.wait()?;
        if signal == "-INT" {
            assert_eq!(status.code(), Some(130));
            assert!(Checkpoint::load(path("stopped"))?.get::<usize>("step")? < steps);
        }
    }
    // The second run has nothing left to do.
    for _ in 0..2 {
        let resumed = results(&command("stopped").output()?);
        for key in ["train_loss", "val_loss", "best_val_loss"] {
            assert_eq!(resumed[key].as_f64().unwrap(), whole[key].as_f64().unwrap());
        }
        assert!(fs::read(path("stopped"))? == fs::read(path("whole"))?);
    }

    assert!(refusal(&command("text").output()?).contains("not a safetensors file"));
    assert!(refusal(&command("text/inside").output()?).contains("cannot write"));
    Ok(())
}

#[test]
fn a_stopped_run_ends_with_the_same_bytes() -> Result<()> {
    interrupt_kill_and_resume("cpu")
}

#[test]
#[ignore = "needs a GPU"]
fn a_stopped_run_ends_with_the_same_bytes_on_the_gpu() -> Result<()> {
    interrupt_kill_and_resume("cuda")
}
