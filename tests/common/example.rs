//! Running the examples as their users do.

use std::{
    path::PathBuf,
    process::{Command, Output},
};

/// Builds an example with the profile of this test, and gives the command that runs it.
pub fn example(name: &str) -> Command {
    let test = std::env::current_exe().unwrap();
    let folder: PathBuf = test.ancestors().nth(2).unwrap().into();
    let profile = folder.file_name().unwrap().to_str().unwrap();
    let profile = if profile == "debug" { "dev" } else { profile };
    // Other packages would give other features, and so a second build of the library. Only the
    // models have `serde_json` keep keys in order.
    let has_models = serde_json::json!({"b": 0, "a": 0})
        .to_string()
        .starts_with("{\"b");
    let built = Command::new(env!("CARGO"))
        .args(["build", "--quiet", "--profile", profile, "--example", name])
        .args((!has_models).then_some("--package=stepscope-workspace"))
        .current_dir(env!("CARGO_MANIFEST_DIR"))
        .status();
    assert!(built.unwrap().success(), "the example does not build");
    Command::new(folder.join("examples").join(name))
}

/// The object on the last line of a run that must succeed.
#[track_caller]
pub fn results(output: &Output) -> serde_json::Value {
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{errors}");
    let text = String::from_utf8_lossy(&output.stdout);
    serde_json::from_str(text.lines().last().unwrap()).unwrap()
}

/// The one error of a run that must be refused without a panic. It may have said which columns it took.
#[track_caller]
pub fn refusal(output: &Output) -> String {
    let errors = String::from_utf8_lossy(&output.stderr).into_owned();
    assert!(matches!(output.status.code(), Some(1 | 2)), "{errors}");
    let lines = errors.lines().filter(|line| !line.starts_with("reading "));
    assert_eq!(lines.count(), 1, "{errors}");
    errors
}
