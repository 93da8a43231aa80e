//! Our side of the benchmark. The models are in plain ops, because they stand for users' code.
//! Each has a twin in `bench/peer`.

mod bert;
#[path = "../../models/src/bin/stepscope-lm/command/mod.rs"]
mod common;
mod decode;
mod depthwise;
mod gpt;
mod job;
mod llama;
mod lstm;
mod measure;
mod mlp;
mod mobilenet;
mod moe;
mod pinn;
mod resnet;
mod sampling;
#[cfg(test)]
mod tests;
mod unet;
mod vit;
mod weights;

use std::process::ExitCode;

use common::{Outcome, positive};
use job::{Job, Setup};
use stepscope::prelude::*;

/// Times one workload of the benchmark. `python bench/compare.py` runs them all against PyTorch.
#[derive(clap::Parser)]
struct Arguments {
    workload: Workload,
    /// cpu, cuda or cuda:N [default: the best present, or a simulated GPU for --plan]
    #[arg(long)]
    device: Option<String>,
    /// Shrink the model and the batch, to try the code on a CPU
    #[arg(long)]
    tiny: bool,
    /// How many layers the model has, or blocks in each of its stages
    #[arg(long, value_name = "N", value_parser = positive)]
    layers: Option<usize>,
    /// How many steps come before the timed ones
    #[arg(long, value_name = "N", value_parser = positive, default_value_t = 6)]
    warmup: usize,
    /// How many steps are timed
    #[arg(long, value_name = "N", value_parser = positive, default_value_t = 15)]
    steps: usize,
    /// Reserve no more than this
    #[arg(long, value_name = "MIB", value_parser = positive)]
    memory_limit: Option<usize>,
    /// Give the plan of a step without running it. This needs no GPU
    #[arg(long)]
    plan: bool,
    /// Print each program as it is compiled
    #[arg(long)]
    programs: bool,
    /// End the output with one line of JSON
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
enum Workload {
    Resnet50,
    Resnet50Tf32,
    Resnet50F32,
    /// Each batch has pictures of a new size
    Resnet50Ragged,
    Mobilenet,
    Unet,
    Vit,
    Lstm,
    Pinn,
    Llama360m,
    /// Each batch has a new length
    Llama360mRagged,
    Llama1b,
    Llama1bFp8,
    Llama1bLora,
    LlamaPacked,
    LlamaLong,
    /// `llama-long` with no checkpoints
    LlamaLongPlain,
    Llama3b,
    Llama8bLora,
    Llama8bNf4,
    Llama8bLong,
    Bert,
    Moe,
    Decode,
    TopK,
    TopP,
    Gpt2,
    Small,
    /// `small` in f32. It and those below are on the CPU unless --device says otherwise
    Cpu,
    Resnet18,
    Depthwise3,
    Depthwise7,
}

impl Workload {
    fn is_for_the_cpu(self) -> bool {
        use Workload::*;
        matches!(self, Cpu | Resnet18 | Depthwise3 | Depthwise7)
    }

    fn precision(self) -> Precision {
        match self {
            Workload::Lstm | Workload::Resnet50Tf32 => Precision::Tf32,
            Workload::Pinn | Workload::Resnet50F32 => Precision::F32,
            Workload::Llama1bFp8 => Precision::Fp8,
            _ if self.is_for_the_cpu() => Precision::F32,
            _ => Precision::Bf16,
        }
    }

    fn build(self, setup: &Setup) -> Result<Job> {
        setup.device.set_precision(self.precision());
        match self {
            Workload::Resnet18 => resnet::job(setup, resnet::RESNET_18),
            Workload::Resnet50 => resnet::job(setup, resnet::RESNET_50),
            Workload::Resnet50Tf32 | Workload::Resnet50F32 => {
                resnet::job(setup, resnet::RESNET_50_OF_64)
            }
            Workload::Resnet50Ragged => resnet::job(setup, resnet::RESNET_50_RAGGED),
            Workload::Mobilenet => mobilenet::job(setup),
            Workload::Depthwise3 => depthwise::job(setup, 144, 3),
            Workload::Depthwise7 => depthwise::job(setup, 96, 7),
            Workload::Unet => unet::job(setup),
            Workload::Vit => vit::job(setup),
            Workload::Lstm => lstm::job(setup),
            Workload::Pinn => pinn::job(setup),
            Workload::Llama360m => llama::job(setup, llama::LLAMA_360M),
            Workload::Llama360mRagged => llama::job(setup, llama::LLAMA_360M_RAGGED),
            Workload::Llama1b | Workload::Llama1bFp8 => llama::job(setup, llama::LLAMA_1B),
            Workload::LlamaPacked => llama::job(setup, llama::LLAMA_PACKED),
            Workload::Llama1bLora => llama::job(setup, llama::LLAMA_1B_LORA),
            Workload::LlamaLong => llama::job(setup, llama::LLAMA_LONG),
            Workload::LlamaLongPlain => llama::job(setup, llama::LLAMA_LONG_PLAIN),
            Workload::Llama3b => llama::job(setup, llama::LLAMA_3B),
            Workload::Llama8bLora => llama::job(setup, llama::LLAMA_8B_LORA),
            Workload::Llama8bNf4 => llama::job(setup, llama::LLAMA_8B_NF4),
            Workload::Llama8bLong => llama::job(setup, llama::LLAMA_8B_LONG),
            Workload::Bert => bert::job(setup),
            Workload::Moe => llama::job(setup, llama::MOE),
            Workload::Decode => decode::job(setup),
            Workload::TopK => sampling::job(setup, sampling::top_k),
            Workload::TopP => sampling::job(setup, sampling::top_p),
            Workload::Gpt2 => gpt::job(setup, gpt::GPT2),
            Workload::Small | Workload::Cpu => gpt::job(setup, gpt::SMALL),
        }
    }
}

fn run(arguments: Arguments) -> Outcome<()> {
    let workload = arguments.workload;
    if arguments.programs && log::set_logger(&Programs).is_ok() {
        log::set_max_level(log::LevelFilter::Trace);
    }
    let device = match &arguments.device {
        Some(name) => name.parse()?,
        None if workload.is_for_the_cpu() => Device::cpu(),
        None if arguments.plan => Device::simulated_gpu(),
        None => Device::best(),
    };
    device.seed(0);
    device.set_memory_limit(arguments.memory_limit.map(|mebibytes| mebibytes << 20));
    let setup = Setup {
        device: device.clone(),
        tiny: arguments.tiny,
        layers: arguments.layers,
    };
    let results = if arguments.plan {
        measure::plan(&device, || workload.build(&setup))?
    } else {
        let job = workload.build(&setup)?;
        measure::time(&device, job, arguments.warmup, arguments.steps)?
    };
    if arguments.json {
        println!("{results}");
    }
    Ok(())
}

/// Prints each compiled program.
struct Programs;

impl log::Log for Programs {
    fn enabled(&self, _: &log::Metadata) -> bool {
        true
    }

    fn log(&self, record: &log::Record) {
        eprintln!("{}", record.args());
    }

    fn flush(&self) {}
}

fn main() -> ExitCode {
    common::main(run)
}
