use clap::ValueEnum;
use stepscope::prelude::*;

use crate::{Workload, job::Setup, measure};

fn setup(tiny: bool) -> Setup {
    Setup {
        device: Device::cpu(),
        tiny,
        layers: None,
    }
}

// One test, because the CPU's precision and the seed are the whole process's.
#[test]
fn tiny_forms_learn_and_full_forms_plan() -> Result<()> {
    for &workload in Workload::value_variants() {
        check_tiny_form(workload)?;
    }
    // The counts of PyTorch's twins.
    for (workload, params) in [
        (Workload::Resnet18, 11_689_512),
        (Workload::Resnet50, 25_557_032),
        (Workload::Vit, 86_567_656),
        (Workload::Llama360m, 361_821_120),
        (Workload::Bert, 109_483_778),
        (Workload::Gpt2, 124_475_904),
    ] {
        let plan = measure::plan(&Device::cpu(), || workload.build(&setup(false)))?;
        assert_eq!(plan["params"], params, "{workload:?}");
        assert!(
            plan["planned_peak"].as_u64() > Some(8 * params),
            "{workload:?}"
        );
    }
    check_plans_under_limits()
}

/// Each with its limit in MiB, and the most slowdown that may be predicted.
fn check_plans_under_limits() -> Result<()> {
    let (device, tiny, layers) = (Device::simulated_gpu(), false, None);
    let setup = Setup {
        device,
        tiny,
        layers,
    };
    for (workload, limit, slowdown) in [
        (Workload::Gpt2, 4759, 1.05),
        (Workload::Llama1bLora, 4 << 10, 1.4),
        (Workload::LlamaLongPlain, 6 << 10, 1.25),
        (Workload::Llama8bNf4, 7 << 10, 1.4),
        (Workload::Llama8bLong, 24 << 10, 1.4),
        (Workload::Llama3b, 16 << 10, 3.0),
        (Workload::Resnet50, 1917, 1.3),
        (Workload::Unet, 1697, 1.3),
    ] {
        setup.device.set_memory_limit(Some(limit << 20));
        let plan = measure::plan(&setup.device, || workload.build(&setup))?;
        let figure = |name: &str| plan[name].as_f64().unwrap();
        let fits = figure("planned_peak") <= (limit << 20) as f64 && figure("host") < 100e9;
        assert!(
            fits && (1.001..slowdown).contains(&figure("slowdown")),
            "{workload:?}: {plan}"
        );
    }
    Ok(())
}

fn check_tiny_form(workload: Workload) -> Result<()> {
    const STEPS: usize = 12;
    Device::cpu().seed(0);
    let mut job = workload.build(&setup(true))?;
    let mut losses = Vec::new();
    for number in 0..STEPS {
        if let Some(loss) = (job.step)(number)? {
            losses.push(loss.item()?);
        }
    }
    if matches!(workload, Workload::Decode | Workload::TopK | Workload::TopP) {
        assert!(losses.is_empty());
        return Ok(());
    }
    let [early, late] = [&losses[..3], &losses[STEPS - 3..]].map(|part| part.iter().sum::<f32>());
    let is_finite = losses.iter().all(|loss| loss.is_finite());
    assert!(is_finite && late < early, "{workload:?}: {losses:?}");
    Ok(())
}
