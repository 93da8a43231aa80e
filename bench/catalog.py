"""The workloads of the benchmark, and how long each is run."""

from dataclasses import dataclass

MODES = ("eager", "eager+graph", "compiled", "compiled+graph")


@dataclass(frozen=True)
class Workload:
    name: str
    # What both sides compute in.
    precision: str
    warmup: int
    steps: int
    # A generous guess at the GPU memory that PyTorch takes to compile it.
    compile_gib: int = 0
    modes: tuple[str, ...] = MODES
    trains: bool = True
    on_cpu: bool = False
    # If it is another workload, with our side kept from cuDNN.
    without_cudnn: str | None = None


BF16_STREAM, F32_STREAM = "bf16, bf16 stream", "bf16, f32 stream"

WORKLOADS = {
    workload.name: workload
    for workload in [
        Workload("resnet50", "bf16", 6, 15, 16),
        Workload("resnet50-no-cudnn", "bf16", 6, 15, 16, without_cudnn="resnet50"),
        Workload("resnet50-tf32", "TF32", 6, 15, 12),
        Workload("resnet50-f32", "f32", 6, 15, 12),
        # No size comes twice, which rules out a graph and compiling for fixed shapes.
        Workload("resnet50-ragged", "bf16", 6, 24, modes=("eager",)),
        Workload("mobilenet", "bf16", 6, 15, 14),
        Workload("unet", "bf16", 6, 15, 20),
        Workload("vit", BF16_STREAM, 6, 15, 14),
        Workload("lstm", "TF32", 10, 50, 2),
        Workload("pinn", "f32", 10, 100, 2),
        Workload("llama360m", F32_STREAM, 6, 8, 10),
        Workload("llama360m-ragged", F32_STREAM, 6, 8, modes=()),
        Workload("llama1b", F32_STREAM, 6, 8, 14),
        Workload("llama1b-fp8", "fp8, f32 stream", 6, 8, modes=()),
        Workload("llama1b-lora", BF16_STREAM, 6, 8, 12),
        # FlexAttention stores every score unless it is compiled.
        Workload("llama-packed", BF16_STREAM, 6, 8, 12, modes=("compiled", "compiled+graph")),
        Workload("llama-long", BF16_STREAM, 5, 5, 40),
        Workload("bert", F32_STREAM, 6, 26, 3),
        Workload("moe", F32_STREAM, 6, 15, 8),
        Workload("decode", BF16_STREAM, 16, 112, 2, trains=False),
        Workload("top-k", "f32", 20, 400, 1, trains=False),
        Workload("top-p", "f32", 20, 400, 1, trains=False),
        Workload("gpt2", BF16_STREAM, 6, 20, 14),
        Workload("small", BF16_STREAM, 20, 400, 1),
        # Its steps are the rest of its batches, whose changing shapes rule out a graph.
        Workload("translate", F32_STREAM, 10, 290, modes=("eager",)),
        Workload("host", "the host's share of `small`", 0, 0, modes=(), trains=False),
        Workload("cpu", "f32", 10, 50, on_cpu=True),
        Workload("resnet18", "f32", 5, 8, on_cpu=True),
        Workload("depthwise3", "f32", 10, 50, on_cpu=True),
        Workload("depthwise7", "f32", 10, 50, on_cpu=True),
    ]
}
