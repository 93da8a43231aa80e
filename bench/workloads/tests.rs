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
