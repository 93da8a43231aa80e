//! Hands our results to `peers/against_pytorch.py`, which computes them again and compares.

use std::{
    io::Write,
    process::{Command, Stdio},
};

use serde_json::{Value, json};
use stepscope::prelude::*;

use crate::{
    cases::{self, Case, Outcome, as_params, weights},
    common::{alone, values},
};

/// A script of `peers`, run by `$PYTHON`.
pub fn script(name: &str) -> Command {
    let mut command = Command::new(std::env::var_os("PYTHON").unwrap_or("python3".into()));
    command.arg(format!(
        "{}/tests/ops/peers/{name}",
        env!("CARGO_MANIFEST_DIR")
    ));
    command
}

pub fn judge(kind: &str, records: Vec<Value>) {
    let mut command = script("against_pytorch.py");
    let mut child = command
        .arg(kind)
        .stdin(Stdio::piped())
        .spawn()
        .expect("Python starts");
    let sent = child
        .stdin
        .take()
        .unwrap()
        .write_all(json!(records).to_string().as_bytes());
    assert!(
        child.wait().unwrap().success() && sent.is_ok(),
        "PyTorch disagrees, as printed above"
    );
}

/// Numbers go as text, since JSON has no infinities.
pub fn encode(tensor: &Tensor) -> Value {
    let values = Vec::from_iter(values(tensor).iter().map(f64::to_string));
    json!({"dtype": tensor.dtype().to_string(), "shape": tensor.shape(), "values": values})
}

#[train_step]
fn outcome(case: &Case, params: &[Param]) -> Outcome {
    case.outcome(step, params)
}

#[test]
#[ignore = "needs PyTorch"]
fn ops_match() -> Result<()> {
    let _alone = alone();
    let mut records = Vec::new();
    for case in cases::all() {
        for inputs in &case.inputs {
            let Outcome { result, gradients } =
                outcome(&case, &as_params(&inputs.tensors, &Device::cpu())?);
            records.push(json!({
                "name": case.describe(inputs),
                "expression": case.pytorch,
                "operands": case.operands,
                "inputs": Vec::from_iter(inputs.tensors.iter().map(encode)),
                "smooth": inputs.smooth,
                "result": encode(&result),
                "weights": encode(&weights(result.shape(), 0)),
                "gradients": Vec::from_iter(gradients.iter().map(|x| x.as_ref().map(encode))),
            }));
        }
    }
    judge("ops", records);
    Ok(())
}
