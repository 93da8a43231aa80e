//! What a plan and an error say of a step's floor, and what the planner does above it.

use stepscope::{Cause, Saving, prelude::*};

use crate::{common::alone, models::start_afresh};

#[derive(Clone, Copy, Debug)]
enum Read {
    Never,
    BeforeBackward,
    Norm,
    AfterUpdate,
}

#[train_step(call)]
fn train(layers: &[nn::Linear], opt: &mut AdamW, rows: usize, read: Read) -> Result<()> {
    let x = step.ones([rows, layers[0].weight.shape()[1]]);
    let logits = layers.iter().fold(x, |x, layer| layer.forward(&x.tanh()));
    let loss = logits.cross_entropy(step.zeros([rows]).to_dtype(DType::I64));
    if matches!(read, Read::BeforeBackward) {
        loss.item()?;
    }
    let grads = loss.backward();
    if !matches!(read, Read::Norm) || grads.norm().item()? < 1e3 {
        opt.step(grads)?;
    }
    if matches!(read, Read::AfterUpdate) {
        loss.item()?;
    }
    Ok(())
}

fn model(depth: usize, classes: usize) -> (Vec<nn::Linear>, AdamW) {
    let layers = Vec::from_iter(
        (1..=depth).map(|layer| nn::Linear::new(32, if layer < depth { 32 } else { classes })),
    );
    let opt = AdamW::new(&layers, 1e-3);
    (layers, opt)
}

#[test]
fn a_wide_head_runs_in_tiles_at_the_floor_of_its_first_step() -> Result<()> {
    let (_alone, device) = (alone(), Device::cpu());
    for read in [
        Read::Never,
        Read::BeforeBackward,
        Read::Norm,
        Read::AfterUpdate,
    ] {
        start_afresh(&device)?;
        let (layers, mut opt) = model(3, 2000);
        let free = device.plan(|| train(&layers, &mut opt, 1024, read))?;
        assert!(
            free.floor < free.peak / 3 && free.slowdown == 1.0 && free.choices.is_empty(),
            "{read:?}: {free}"
        );
        let assumes = matches!(read, Read::BeforeBackward | Read::Norm);
        assert_eq!(
            free.to_string().contains("assumes that the read at tests"),
            assumes,
            "{read:?}"
        );
        device.reset_peak();
        (0..2).try_for_each(|_| train(&layers, &mut opt, 1024, read))?;
        assert_eq!(device.memory().peak_allocated, free.peak, "{read:?}");
        drop((layers, opt));

        let (layers, mut opt) = model(3, 2000);
        device.set_memory_limit(Some(free.floor));
        let tight = device.plan(|| train(&layers, &mut opt, 1024, read))?;
        assert!(
            tight
                .choices
                .iter()
                .any(|own| own.saving == Saving::Tiled && own.location.file() == file!())
        );
        (0..3).try_for_each(|_| train(&layers, &mut opt, 1024, read))?;
        device.set_memory_limit(None);
    }
    Ok(())
}

#[test]
fn an_error_gives_the_floor_and_a_retry_at_that_runs() -> Result<()> {
    let (_alone, device) = (alone(), Device::cpu());
    for read in [Read::Never, Read::AfterUpdate] {
        start_afresh(&device)?;
        let (layers, mut opt) = model(12, 32);
        device.set_memory_limit(Some(device.memory().reserved + (8 << 10)));
        let message = train(&layers, &mut opt, 4096, read)
            .unwrap_err()
            .to_string();
        let words = Vec::from_iter(message.split("needs ").nth(1).unwrap().split(' '));
        let need =
            words[0].parse::<f64>().unwrap() * if words[1] == "KiB" { 1024.0 } else { 1048576.0 };
        let is_cut = matches!(read, Read::AfterUpdate);
        assert_eq!(
            [words[2] == "at", message.contains("its `floor`")],
            [is_cut; 2],
            "{message}"
        );
        device.set_memory_limit(Some((need * if is_cut { 1.5 } else { 1.0 }) as usize));
        train(&layers, &mut opt, 4096, read)?;
        device.set_memory_limit(None);
    }
    Ok(())
}

#[test]
fn the_diagnosis_and_the_report_say_what_a_limit_costs() -> Result<()> {
    let (_alone, device) = (alone(), Device::cpu());
    start_afresh(&device)?;
    let (layers, mut opt) = model(24, 32);
    let costs = || {
        device
            .diagnose()
            .iter()
            .any(|finding| finding.cause == Cause::ShortOfMemory)
    };
    (0..20).try_for_each(|_| train(&layers, &mut opt, 256, Read::Never))?;
    assert!(!costs());
    let plan = device.plan(|| train(&layers, &mut opt, 256, Read::Never))?;
    device.set_memory_limit(Some(plan.floor));
    train(&layers, &mut opt, 256, Read::Never)?;
    let path = std::env::temp_dir().join(format!("stepscope-choices-{}.html", std::process::id()));
    device.save_memory_report(&path)?;
    assert!(
        costs()
            && std::fs::read_to_string(&path)
                .unwrap()
                .contains("<td>recomputed</td>")
    );
    std::fs::remove_file(path).unwrap();
    device.set_memory_limit(None);
    (0..20).try_for_each(|_| train(&layers, &mut opt, 256, Read::Never))?;
    assert!(!costs());
    Ok(())
}

#[test]
fn a_simulated_card_streams_its_state_until_the_host_is_full() -> Result<()> {
    let (_alone, card) = (alone(), Device::simulated_gpu());
    let plan = || {
        card.plan(|| {
            let layers = Vec::from_iter((0..16).map(|_| nn::Linear::new(4096, 4096)));
            layers.to(&card)?;
            train(
                &layers,
                &mut AdamW::new(&layers, 1e-3),
                4096,
                Read::BeforeBackward,
            )
        })
    };
    let free = plan()?;
    card.set_memory_limit(Some(1 << 30));
    let tight = plan();
    Device::cpu().set_memory_limit(Some(1 << 30));
    let refused = plan();
    card.set_memory_limit(None);
    Device::cpu().set_memory_limit(None);
    let tight = tight?;
    assert!(
        free.peak > 4 << 30 && free.host == 0 && free.floor < 1 << 29,
        "{free}"
    );
    assert!(
        tight.peak <= 1 << 30 && tight.host > 2 << 30 && tight.slowdown > 1.05,
        "{tight}"
    );
    assert!(refused.is_err_and(
        |error| error.kind() == ErrorKind::OutOfMemory && error.to_string().contains("host")
    ));
    assert!(
        Tensor::ones([2])
            .to(&card)
            .unwrap_err()
            .to_string()
            .contains("only inside `plan`")
    );
    Ok(())
}
