//! The node cases of the `onnx` package, for the ops that it shares with us.

mod node;
mod plain;
mod spatial;

use std::{collections::BTreeSet, panic::catch_unwind};

use stepscope::prelude::*;

use self::node::{Node, Translation};
use crate::{
    common::{alone, values},
    pytorch::script,
};

/// ONNX expects NaN from some cases.
fn agrees(ours: &Tensor, theirs: &Tensor) -> bool {
    let relative = if theirs.dtype() == DType::Bf16 {
        2e-2
    } else {
        1e-3
    };
    let close = |(a, e): (&f64, f64)| {
        *a == e
            || a.is_nan() && e.is_nan()
            || e.is_finite() && (a - e).abs() <= 1e-5 + relative * e.abs()
    };
    ours.shape() == theirs.shape() && values(ours).iter().zip(values(theirs)).all(close)
}

#[eval_step(call)]
fn run(translate: Translation, node: &Node) -> Option<Vec<Tensor>> {
    let inputs = Vec::from_iter(
        node.inputs
            .iter()
            .map(|x| x.as_ref().map(|x| step.input(x))),
    );
    let results = translate(node, inputs[0].as_ref()?, &inputs)?;
    Some(results.iter().map(Var::detach).collect())
}

#[test]
#[ignore = "needs the onnx package"]
fn node_cases_pass() {
    let _alone = alone();
    let ops = [plain::OPS, spatial::OPS].concat();
    let mut command = script("onnx_cases.py");
    let printed = command.args(ops.iter().map(|(op, _)| op)).output().unwrap();
    assert!(
        printed.status.success(),
        "{}",
        String::from_utf8_lossy(&printed.stderr)
    );

    let (mut passed, mut skipped, mut failed) = (0, Vec::new(), Vec::new());
    let mut untested = BTreeSet::from_iter(ops.iter().map(|(op, _)| *op));
    for node in String::from_utf8(printed.stdout)
        .unwrap()
        .lines()
        .map(Node::parse)
    {
        let (op, translate) = ops.iter().find(|(op, _)| *op == node.op).unwrap();
        match catch_unwind(std::panic::AssertUnwindSafe(|| run(*translate, &node))) {
            Ok(None) => skipped.push(node.name),
            Ok(Some(ours))
                if ours
                    .iter()
                    .zip(&node.outputs)
                    .all(|(ours, theirs)| agrees(ours, theirs)) =>
            {
                passed += 1;
                untested.remove(op);
            }
            _ => failed.push(node.name),
        }
    }
    println!(
        "{passed} cases of {} ops pass. {} use options that we lack: {skipped:?}",
        ops.len(),
        skipped.len()
    );
    assert!(
        failed.is_empty() && untested.is_empty(),
        "failed: {failed:?}\nno case passed: {untested:?}"
    );
}
