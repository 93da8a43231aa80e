//! A run with loader threads, accumulation and sharded saves, stopped anywhere.

use std::{
    env, fs,
    io::{BufRead, BufReader},
    path::Path,
    process::{Command, Stdio},
    thread,
    time::Duration,
};

use stepscope::{data::Loader, prelude::*};

use crate::{
    common::{alone, weights},
    support::*,
};

on_both_devices!(a_window_resumes_from_any_batch);

const WINDOW: usize = 3;

#[derive(Module)]
struct Experts {
    norm: nn::BatchNorm,
    experts: [nn::Linear; 2],
}

/// Only one expert has gradients in each batch, so a restored window holds some for the other.
#[train_step]
fn accumulate(model: &Experts, sum: &mut GradSum, x: &Tensor, number: usize) -> Result<()> {
    let hidden = model.norm.forward(&step.input(x)).dropout(0.2);
    let loss = model.experts[number / 2 % 2].forward(&hidden).mse(x);
    sum.add(loss.backward(), x.size(0))
}

#[train_step]
fn update(opt: &mut AdamW, sum: &mut GradSum) -> Result<()> {
    opt.step(sum.take(step))
}

/// Trains until batch `end`, from the checkpoint in `folder` if there is one. A later start has
/// another seed, other settings and other workers, none of which may show.
fn run(device: &Device, folder: &Path, end: usize) -> Result<()> {
    let path = folder.join("checkpoint");
    let resumes = path.exists();
    device.seed(u64::from(resumes));
    let model = Experts {
        norm: nn::BatchNorm::new(3),
        experts: [(); 2].map(|()| nn::Linear::new(3, 3)),
    };
    model.to(device)?;
    let augment = |rows: &[usize]| Tensor::randn([rows.len(), 3]) + rows[0] as f32 * 0.1;
    let mut loader = Loader::new(22, 4, augment)
        .shuffle(5)
        .workers(2 + usize::from(resumes));
    let (mut opt, mut sum) = (AdamW::new(&model, 1e-2), GradSum::new());
    if resumes {
        let saved = Checkpoint::load(&path)?;
        saved.restore(&model, &mut opt)?;
        sum.load_state(saved.state("sum")?)?;
        loader.seek(saved.get("loader")?);
    } else {
        let biases = |name: &str, _: &Param| name.ends_with("bias");
        opt = opt
            .betas(0.8, 0.9)
            .clip_norm(1.0)
            .group(biases, Group::new().lr_scale(2.0));
    }
    for (number, x) in (loader.position()..end).zip(loader.cycle()) {
        if number % WINDOW == 0 && !sum.is_empty() {
            update(&mut opt, &mut sum)?;
        }
        accumulate(&model, &mut sum, &x, number)?;
        model
            .state()
            .save_sharded(folder.join("model"), 40 + 30 * (number % 3))?;
        let checkpoint = Checkpoint::new(&model, &opt).with("loader", loader.position());
        checkpoint.with_state("sum", sum.state()).save(&path)?;
        println!("saved");
    }
    Ok(())
}

/// The name and bytes of each file of a run.
fn files(folder: &Path) -> Result<Vec<(String, Vec<u8>)>> {
    assert_eq!(listing(folder), ["checkpoint", "model"]);
    let shards = listing(&folder.join("model"))
        .into_iter()
        .map(|name| format!("model/{name}"));
    let names = shards.chain(["checkpoint".to_owned()]);
    names
        .map(|name| Ok((name.clone(), fs::read(folder.join(name))?)))
        .collect()
}

fn a_window_resumes_from_any_batch(device: &Device) -> Result<()> {
    const END: usize = 14;
    let (whole, stopped) = (folder(), folder());
    run(device, whole.path(), END)?;
    for end in 1..=END {
        run(device, stopped.path(), end)?;
        assert_eq!(files(whole.path())? == files(stopped.path())?, end == END);
    }
    Ok(())
}

#[test]
fn a_run_that_is_killed_again_and_again_ends_with_the_same_bytes() -> Result<()> {
    const NAME: &str = "resuming::a_run_that_is_killed_again_and_again_ends_with_the_same_bytes";
    const END: usize = 100;
    let _alone = alone();
    if let Some(folder) = env::var_os(CHILD_PATH) {
        return run(&Device::cpu(), folder.as_ref(), END);
    }
    let (whole, killed) = (folder(), folder());
    let delays = Tensor::randint(0..4_000, [24]).to_vec::<i64>()?;
    run(&Device::cpu(), whole.path(), END)?;
    for delay in delays {
        let mut child = Command::new(env::current_exe()?);
        let mut child = child
            .args(only(NAME))
            .env(CHILD_PATH, killed.path())
            .stdout(Stdio::piped())
            .spawn()?;
        let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
        lines.find(|line| line.as_ref().unwrap().ends_with("saved"));
        thread::sleep(Duration::from_micros(delay as u64));
        child.kill().and(child.wait())?;
        assert_eq!(State::load(killed.path().join("model"))?.len(), 9);
    }
    run(&Device::cpu(), killed.path(), END)?;
    assert!(files(whole.path())? == files(killed.path())?);
    Ok(())
}

#[test]
fn a_state_that_is_no_grad_sums_changes_nothing() -> Result<()> {
    #[train_step(call)]
    fn add_then_list(weight: &Param, sum: &mut GradSum, adds: bool) -> Result<usize> {
        if adds {
            return sum.add(step.param(weight).sum().backward(), 1).map(|()| 0);
        }
        Ok(sum.take(step).iter().count())
    }
    let _alone = alone();
    let (weight, mut sum) = (Param::new(Tensor::zeros([2])), GradSum::new());
    add_then_list(&weight, &mut sum, true)?;
    let saved = sum.state();
    let mut odd = saved.clone();
    odd.insert("lr", Tensor::scalar(1.0));
    assert_says(
        sum.load_state(odd),
        ErrorKind::BadData,
        &["`lr`", "nothing was loaded"],
    );
    let mut elsewhere = saved.clone();
    elsewhere.insert("rank", Tensor::from_vec(vec![1_i64, 2], [2]));
    assert_says(
        sum.load_state(elsewhere),
        ErrorKind::BadData,
        &["rank 1 of 2"],
    );
    assert_eq!(add_then_list(&weight, &mut sum, false)?, 1);

    sum.load_state(saved)?;
    assert_says(
        add_then_list(&weight, &mut sum, false),
        ErrorKind::Usage,
        &["cannot be listed"],
    );
    assert!(!sum.is_empty() && weights(&weight) == [0.0; 2]);
    Ok(())
}
