//! No header takes memory out of proportion to its size.

#![cfg(target_os = "linux")]

use std::{env, fs, path::Path, process::Command};

use stepscope::prelude::*;

use crate::support::*;

/// The most memory that this process has held.
fn peak() -> Result<u64> {
    let status = fs::read_to_string("/proc/self/status")?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:"));
    Ok(1024
        * line
            .unwrap()
            .trim_end_matches("kB")
            .trim()
            .parse::<u64>()
            .unwrap())
}

fn open_within_bounds(path: &Path) -> Result<()> {
    let before = peak()?;
    let outcome = match path.extension().unwrap().to_str().unwrap() {
        "checkpoint" => Checkpoint::load(path).map(drop),
        "npy" => Tensor::load_npy(path).map(drop),
        _ => Weights::open(path).map(drop),
    };
    let (taken, size) = (peak()? - before, fs::metadata(path)?.len());
    assert!(taken < 20 * size, "{taken} bytes for {size}");
    match path.ends_with("good.safetensors") {
        true => outcome?,
        false => assert!(outcome.unwrap_err().to_string().len() < 1000),
    }
    Ok(())
}

#[test]
fn memory_is_proportional_to_the_header() -> Result<()> {
    if let Some(path) = env::var_os(CHILD_PATH) {
        return open_within_bounds(path.as_ref());
    }
    let framed = |text: String| [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat();
    let entry = |shape: &str| {
        framed(format!(
            r#"{{"w":{{"dtype":"F32","data_offsets":[0,0],"shape":[{shape}1]}}}}"#
        ))
    };
    let table = |count: u32, value: &str| {
        Vec::from_iter((0..count).map(|n| format!(r#""{n:x}":{value}"#))).join(",")
    };
    let (trees, ones) = (r#"{"":0},"#.repeat(200_000), "1,".repeat(500_000));
    let (texts, empty) = (
        table(100_000, r#""x""#),
        r#"{"dtype":"U8","shape":[0],"data_offsets":[0,0]}"#,
    );
    let array = format!("{{'descr': '<f4', 'fortran_order': False, 'shape': ({ones})}}");
    let files = [
        ("trees.safetensors", entry(&trees)),
        ("trees.checkpoint", entry(&trees)),
        ("ranks.safetensors", entry(&ones)),
        ("text.safetensors", framed(format!(r#"{{"w":"{ones}"}}"#))),
        (
            "good.safetensors",
            framed(format!("{{{}}}", table(30_000, empty))),
        ),
        (
            "notes.checkpoint",
            framed(format!(r#"{{"__metadata__":{{{texts}}}}}"#)),
        ),
        (
            "trees.json",
            format!(r#"{{"metadata":{{"a":[{trees}1]}},"weight_map":[{trees}1]}}"#).into(),
        ),
        (
            "names.json",
            format!(r#"{{"weight_map":{{{texts}}}}}"#).into(),
        ),
        (
            "ranks.npy",
            [
                &b"\x93NUMPY\x02\x00"[..],
                &(array.len() as u32).to_le_bytes(),
                array.as_bytes(),
            ]
            .concat(),
        ),
    ];
    let folder = folder();
    for (name, bytes) in files {
        fs::write(folder.path().join(name), bytes)?;
        let child = Command::new(env::current_exe()?)
            .args(only("headers::memory_is_proportional_to_the_header"))
            .env(CHILD_PATH, folder.path().join(name))
            .output()?;
        let said = String::from_utf8_lossy(&child.stdout);
        assert!(said.contains("1 passed"), "{name}: {child:?}");
    }
    Ok(())
}
