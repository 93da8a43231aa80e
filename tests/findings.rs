//! What the runtime notices, and the honest neighbours for which it stays silent.

#[macro_use]
#[path = "common/mod.rs"]
mod common;

use std::{env, process::Command};

use stepscope::{Cause, prelude::*};

const UPDATES: usize = 80;

#[derive(Module)]
struct Pair {
    first: nn::Linear,
    second: nn::Linear,
}

fn pair() -> Pair {
    Pair {
        first: nn::Linear::new(2, 2),
        second: nn::Linear::new(2, 2),
    }
}

type Forward = for<'s> fn(&Pair, Var<'s>, usize) -> Var<'s>;

const WHOLE: Forward = |net, x, _| net.second.forward(&net.first.forward(&x));
const CUT: Forward = |net, x, _| net.second.forward(&net.first.forward(&x).stop_grad());

#[train_step]
fn train(net: &Pair, opt: &mut Sgd, updates: usize, forward: Forward) -> Result<()> {
    for number in 0..updates {
        opt.step(
            forward(net, step.ones([1, 2]), number)
                .sqr()
                .mean()
                .backward(),
        )?;
    }
    Ok(())
}

/// The sentences of this cause.
fn found(cause: Cause) -> String {
    let findings = Device::cpu().diagnose().into_iter();
    findings
        .filter(|finding| finding.cause == cause)
        .map(|finding| finding.to_string())
        .collect()
}

/// Findings last for the process, so each test has its own. This runs it there, unless this is there.
fn ran_elsewhere() -> bool {
    if env::var_os("FINDINGS").is_some() {
        return false;
    }
    let mut child = Command::new(env::current_exe().unwrap());
    child.args(["--exact", std::thread::current().name().unwrap()]);
    let output = child.env("FINDINGS", "1").output().unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(report.contains("ok. 1 passed"), "{report}");
    true
}

#[track_caller]
fn assert_silent() {
    assert_eq!(
        [Cause::NoGradient, Cause::NoOptimizer, Cause::PicksNothing].map(found),
        ["", "", ""]
    );
}

#[test]
fn a_layer_that_is_cut_off_is_named_until_it_learns_or_is_frozen() -> Result<()> {
    if ran_elsewhere() {
        return Ok(());
    }
    let net = pair();
    let mut opt = Sgd::new(&net, 0.01);
    train(&net, &mut opt, UPDATES, CUT)?;
    let said = found(Cause::NoGradient);
    assert!(
        said.contains("`first.weight`, `first.bias`") && !said.contains("second"),
        "{said}"
    );
    net.freeze(|name| name.starts_with("first"));
    assert_silent();
    net.unfreeze(|_| true);
    train(&net, &mut opt, UPDATES, CUT)?;
    assert_ne!(found(Cause::NoGradient), "");
    train(&net, &mut opt, 1, WHOLE)?;
    assert_silent();
    Ok(())
}

#[test]
fn a_layer_outside_the_optimizer_is_named_with_the_one_that_it_replaced() -> Result<()> {
    if ran_elsewhere() {
        return Ok(());
    }
    let mut net = pair();
    let mut opt = Sgd::new(&net, 0.01);
    let line = line!() + 1;
    net.second = nn::Linear::new(2, 3);
    train(&net, &mut opt, UPDATES, WHOLE)?;
    let said = found(Cause::NoOptimizer);
    assert!(
        said.contains(&format!("{}:{line}:", file!())) && said.contains("`second.weight`"),
        "{said}"
    );
    train(&net, &mut Sgd::new(&net, 0.01), 1, WHOLE)?;
    assert_silent();
    Ok(())
}

#[test]
fn a_layer_that_was_trained_before_can_be_neglected_afterwards() -> Result<()> {
    if ran_elsewhere() {
        return Ok(());
    }
    let [cut, left_out] = [pair(), pair()];
    for net in [&cut, &left_out] {
        train(net, &mut Sgd::new(net, 0.01), 1, WHOLE)?;
    }
    train(&cut, &mut Sgd::new(&cut, 0.01), UPDATES, CUT)?;
    train(
        &left_out,
        &mut Sgd::new(&left_out.second, 0.01),
        UPDATES,
        WHOLE,
    )?;
    drop((cut, left_out));
    for cause in [Cause::NoGradient, Cause::NoOptimizer] {
        assert!(found(cause).contains("`first.weight`"), "{cause:?}");
    }
    Ok(())
}

#[test]
fn an_optimizer_that_never_steps_is_named_much_later() -> Result<()> {
    if ran_elsewhere() {
        return Ok(());
    }
    let net = pair();
    let (mut opt, _forgotten) = (Sgd::new(&net.first, 0.01), Sgd::new(&net.second, 0.01));
    train(&net, &mut opt, 140, WHOLE)?;
    assert_silent();
    train(&net, &mut opt, 20, WHOLE)?;
    assert!(found(Cause::NoOptimizer).contains("not being called"));
    Ok(())
}

#[test]
fn gans_teachers_and_experts_are_left_alone() -> Result<()> {
    if ran_elsewhere() {
        return Ok(());
    }
    let gan = pair();
    let (mut generator, mut critic) = (Sgd::new(&gan.first, 0.01), Sgd::new(&gan.second, 0.01));
    for _ in 0..3 {
        train(&gan, &mut critic, 100, WHOLE)?;
        train(&gan, &mut generator, 1, WHOLE)?;
    }
    let shared = pair();
    let by_turns: Forward =
        |net, x, number| [CUT, WHOLE][usize::from(number % 26 == 25)](net, x, 0);
    train(&shared, &mut Sgd::new(&shared, 0.01), 200, by_turns)?;
    let teachers: [Forward; 3] = [
        CUT,
        |net, x, _| {
            net.second
                .forward(&x.step().with_training(false, || net.first.forward(&x)))
        },
        |net, x, _| net.second.forward(&advice(&net.first, &x)),
    ];
    let mut kept = Vec::new();
    for forward in teachers {
        let net = pair();
        train(&net, &mut Sgd::new(&net.second, 0.01), UPDATES, forward)?;
        kept.push(net);
    }
    let averaged = pair();
    let mut opt = Sgd::new(&averaged, 0.01);
    for _ in 0..UPDATES {
        train(&averaged, &mut opt, 1, CUT)?;
        averaged.first.lerp_from(&averaged.second, 0.1);
    }
    let experts = pair();
    let rarely: Forward = |net, x, number| [&net.first, &net.second][number / 99].forward(&x);
    train(&experts, &mut Sgd::new(&experts, 0.01), 90, rarely)?;
    assert_silent();
    Ok(())
}

#[eval_step(call)]
fn advice<'s>(teacher: &nn::Linear, x: &Var<'s>) -> Var<'s> {
    teacher.forward(x)
}

#[test]
fn a_pick_of_nothing_lists_the_names_and_a_tied_name_counts() -> Result<()> {
    if ran_elsewhere() {
        return Ok(());
    }
    let mut net = pair();
    net.second = nn::Linear::from_params(net.first.weight.share(), None);
    let mut opt =
        Sgd::new(&net, 1.0).group(|name, _| name == "second.weight", Group::new().lr_scale(0));
    let before = common::weights(&net.second);
    train(&net, &mut opt, 1, WHOLE)?;
    assert_eq!(common::weights(&net.second), before);
    assert_silent();

    let _opt = opt.group(|name, _| name == "frist.bias", Group::new());
    net.freeze(|name| name == "frist.bias");
    let said = found(Cause::PicksNothing);
    assert!(
        said.contains("`group`") && said.contains("`freeze`") && said.contains("`first.bias`"),
        "{said}"
    );
    Ok(())
}

#[test]
fn an_eval_step_that_keeps_every_batchs_history_is_named() -> Result<()> {
    #[eval_step(call)]
    fn validate(keeps: bool) -> Result<()> {
        let mut kept = Vec::new();
        for _ in 0..100 {
            let x = step.watch(Tensor::ones([2]));
            let loss = x.sin().sum().grad(&x).sqr().sum();
            loss.item()?;
            kept.push(if keeps { loss } else { loss.stop_grad() });
        }
        Ok(())
    }
    if ran_elsewhere() {
        return Ok(());
    }
    validate(false)?;
    assert_eq!(found(Cause::KeptHistory), "");
    validate(true)?;
    assert!(found(Cause::KeptHistory).contains("`#[eval_step]` on the loop"));
    Ok(())
}

#[test]
fn a_loss_that_is_given_the_wrong_scores_says_what_to_change() {
    type Loss = for<'s> fn(Var<'s>, &Tensor) -> Var<'s>;
    #[train_step(call)]
    fn complaint(layer: &nn::Linear, loss: Loss) -> String {
        let before = found(Cause::WrongScores);
        let _ = loss(layer.forward(&step.ones([3, 2, 2])), &Tensor::arange(2));
        found(Cause::WrongScores)[before.len()..].to_owned()
    }
    if ran_elsewhere() {
        return;
    }
    let layer = nn::Linear::new(2, 2);
    let cases: [(Loss, &str, Loss); 5] = [
        (
            |x, y| x.softmax(-1).i(0).cross_entropy(y),
            "remove the `softmax`",
            |x, y| x.i(0).cross_entropy(y),
        ),
        (
            |x, _| x.sigmoid().bce_with_logits(1),
            "remove the `sigmoid`",
            |x, _| x.bce_with_logits(1),
        ),
        (
            |x, y| x.i(0).nll(y),
            "put `log_softmax(-1)`",
            |x, y| x.i(0).log_softmax(-1).nll(y),
        ),
        (
            |x, _| x.softmax(-1).kl_div(x.softmax(-1)),
            "write `log_softmax`",
            |x, _| x.log_softmax(-1).kl_div(x.softmax(-1)),
        ),
        (
            |x, y| x.i(0).softmax(-1).nll(y),
            "write `log_softmax`",
            |x, y| x.i(0).softmax(-1).ln().nll(y),
        ),
    ];
    for (wrong, advice, right) in cases {
        assert_eq!(complaint(&layer, right), "");
        assert!(complaint(&layer, wrong).contains(advice), "{advice}");
    }
}

#[test]
fn a_train_step_that_only_validates_is_named() -> Result<()> {
    #[train_step]
    fn act_or_learn(net: &Pair, opt: &mut Sgd, learns: bool) -> Result<()> {
        let loss = WHOLE(net, step.ones([1, 2]).dropout(0.5), 0).sqr().mean();
        if learns {
            opt.step(loss.backward())?;
        }
        Ok(())
    }
    #[train_step]
    fn validate(net: &Pair) -> Result<f32> {
        WHOLE(net, step.ones([1, 2]).dropout(0.5), 0).sum().item()
    }
    if ran_elsewhere() {
        return Ok(());
    }
    let net = pair();
    let mut opt = Sgd::new(&net, 0.01);
    (1..60).try_for_each(|number| act_or_learn(&net, &mut opt, number % 20 == 0))?;
    assert_eq!(found(Cause::NeverTrains), "");
    (0..4).try_for_each(|_| validate(&net).map(drop))?;
    assert!(found(Cause::NeverTrains).contains("make it an `#[eval_step]`"));
    Ok(())
}

#[test]
fn with_no_logger_each_finding_is_on_stderr_once() -> Result<()> {
    #[eval_step]
    fn keep(size: usize) -> Vec<Tensor> {
        let mut kept = Vec::new();
        for _ in 0..100 {
            kept.push(step.randn([size]).detach());
        }
        kept
    }
    match env::var("FINDINGS").as_deref() {
        Ok("honest") => {
            keep(1 << 10);
            return Ok(());
        }
        Ok(_) => {
            drop(keep(1 << 16));
            return (0..3)
                .map(|_| pair())
                .try_for_each(|net| train(&net, &mut Sgd::new(&net, 0.01), UPDATES, CUT));
        }
        Err(_) => {}
    }
    let stderr = |program| -> Result<String> {
        let mut child = Command::new(env::current_exe()?);
        child.args([
            "--exact",
            "with_no_logger_each_finding_is_on_stderr_once",
            "--nocapture",
        ]);
        let output = child.env("FINDINGS", program).output()?;
        assert!(output.status.success());
        Ok(String::from_utf8_lossy(&output.stderr).into_owned())
    };
    assert_eq!(stderr("honest")?, "");
    let said = stderr("faulty")?;
    let counts =
        ["is growing", "no gradient", "stepscope: "].map(|words| said.matches(words).count());
    assert_eq!(counts, [1, 1, 2], "{said}");
    Ok(())
}

#[train_step(call)]
fn convolve(layer: &nn::Conv2d, opt: &mut Sgd) -> Result<()> {
    opt.step(layer.forward(&step.ones([2, 16, 8, 8])).mean().backward())
}

#[test]
#[ignore = "needs NVIDIA's driver, and no cuDNN"]
fn convolutions_without_cudnn_say_what_it_would_gain() -> Result<()> {
    let device = Device::cuda(0)?;
    let missing = || {
        let mut findings = device.diagnose().into_iter();
        findings.find(|finding| finding.cause == Cause::MissingLibrary)
    };
    let layer = nn::Conv2d::new(16, 16, 3);
    layer.to(&device)?;
    let mut opt = Sgd::new(&layer, 0.1);
    assert!(missing().is_none());
    for _ in 0..6 {
        convolve(&layer, &mut opt)?;
    }
    let said = missing().expect("it is reported").to_string();
    assert!(said.contains("cuDNN") && said.contains("faster"), "{said}");
    Ok(())
}
