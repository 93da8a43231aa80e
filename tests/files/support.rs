//! A small model, and safetensors files made without the library.

use std::{
    fs,
    path::{Path, PathBuf},
};

use serde_json::{Map, Value, json};
use stepscope::prelude::*;
use tempfile::TempDir;

#[derive(Module)]
pub struct Mlp {
    pub hidden: nn::Linear,
    pub out: nn::Linear,
}

impl Mlp {
    pub fn new() -> Self {
        Mlp {
            hidden: nn::Linear::new(3, 5),
            out: nn::Linear::new(5, 2),
        }
    }

    pub fn on(device: &Device) -> Result<Self> {
        let model = Mlp::new();
        model.to(device).map(|()| model)
    }

    pub fn forward<'s>(&self, x: &Var<'s>) -> Var<'s> {
        self.out
            .forward(&self.hidden.forward(x).tanh().dropout(0.25))
    }
}

/// Set for a test that runs as its own child, to the file or folder that it works on.
pub const CHILD_PATH: &str = "STEPSCOPE_TEST_CHECKPOINT";

/// The arguments with which this program runs one of its tests again.
pub fn only(test: &str) -> [&str; 3] {
    [test, "--exact", "--nocapture"]
}

pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("tests/files/fixtures")
        .join(name)
}

/// Trains on one batch, with no random numbers.
#[train_step]
pub fn fit(model: &nn::Linear, opt: &mut dyn Optimizer, steps: usize) -> Result<()> {
    for _ in 0..steps {
        let x = step.input(Tensor::from_vec(
            vec![1.0_f32, -2.0, 0.5, 3.0, 1.5, -1.0],
            [2, 3],
        ));
        opt.step(model.forward(&x).mse(x.narrow(1, 0, 2)).backward())?;
    }
    Ok(())
}

/// An optimizer with no setting at its default.
pub fn tuned(model: &nn::Linear) -> AdamW {
    let bias = Group::new().lr_scale(0.5).weight_decay(0);
    AdamW::new(model, 0.125)
        .betas(0.8, 0.9)
        .eps(1e-3)
        .weight_decay(0.2)
        .clip_norm(0.5)
        .group(|name, _| name == "bias", bias)
}

pub fn folder() -> TempDir {
    TempDir::new().unwrap()
}

pub fn listing(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).unwrap().flatten();
    let mut names = Vec::from_iter(entries.map(|entry| entry.file_name().into_string().unwrap()));
    names.sort();
    names
}

pub fn file_of(header: &Value, data: &[u8]) -> Vec<u8> {
    let header = header.to_string();
    [
        &(header.len() as u64).to_le_bytes(),
        header.as_bytes(),
        data,
    ]
    .concat()
}

/// A file's header and data.
pub fn parts(file: &[u8]) -> (Value, &[u8]) {
    let (length, rest) = file.split_first_chunk().unwrap();
    let (header, data) = rest.split_at(u64::from_le_bytes(*length) as usize);
    (serde_json::from_slice(header).unwrap(), data)
}

/// Writes tensors, each a name, a type, a shape and bytes.
pub fn write_raw(path: &Path, tensors: &[(&str, &str, &[usize], &[u8])]) {
    let (mut header, mut data) = (Map::new(), Vec::new());
    for (name, dtype, shape, bytes) in tensors {
        let offsets = [data.len(), data.len() + bytes.len()];
        let entry = json!({ "dtype": dtype, "shape": shape, "data_offsets": offsets });
        header.insert(name.to_string(), entry);
        data.extend_from_slice(bytes);
    }
    fs::write(path, file_of(&header.into(), &data)).unwrap();
}

#[track_caller]
pub fn assert_says<T>(outcome: Result<T>, kind: ErrorKind, words: &[&str]) {
    let Err(error) = outcome else {
        panic!("it did not fail with {words:?}")
    };
    assert_eq!(error.kind(), kind, "{error}");
    for word in words {
        assert!(error.to_string().contains(word), "no {word:?} in: {error}");
    }
}
