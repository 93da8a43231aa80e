"""ResNet-18, and ResNet-50 with the stride in each block's second convolution, compiled whole."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.nn import functional

from .job import Job, Setup, pictures, training


def normed_conv(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    nn.init.kaiming_normal_(conv.weight, mode="fan_out", nonlinearity="relu")
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


@dataclass(frozen=True)
class Design:
    depths: tuple[int, ...]
    has_bottlenecks: bool
    rows: int
    precision: str
    # How many batches it takes in turn, each with pictures of another size.
    sizes: int = 1


RESNET_18 = Design((2, 2, 2, 2), has_bottlenecks=False, rows=8, precision="f32")
RESNET_50 = Design((3, 4, 6, 3), has_bottlenecks=True, rows=128, precision="bf16")
RESNET_50_TF32 = replace(RESNET_50, rows=64, precision="TF32")
RESNET_50_F32 = replace(RESNET_50, rows=64, precision="f32")
RESNET_50_RAGGED = replace(RESNET_50, rows=64, sizes=30)


class Block(nn.Module):
    def __init__(self, inputs: int, width: int, outputs: int, stride: int) -> None:
        super().__init__()
        sizes = [(inputs, width, 1, 1), (width, width, 3, stride), (width, outputs, 1, 1)]
        if outputs == width:
            sizes = [(inputs, width, 3, stride), (width, width, 3, 1)]
        self.first, *rest = (normed_conv(*each) for each in sizes)
        self.rest = nn.ModuleList(rest)
        projects = inputs != outputs
        self.shortcut = normed_conv(inputs, outputs, 1, stride) if projects else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        y = self.first(x)
        for layer in self.rest:
            y = layer(y.relu_())
        return y.add_(self.shortcut(x)).relu_()


class Resnet(nn.Module):
    def __init__(self, base: int, depths: list[int], has_bottlenecks: bool) -> None:
        super().__init__()
        layers = [normed_conv(3, base, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
        inputs = base
        for stage, depth in enumerate(depths):
            width = base << stage
            outputs = 4 * width if has_bottlenecks else width
            for block in range(depth):
                layers.append(Block(inputs, width, outputs, 2 if block == 0 and stage > 0 else 1))
                inputs = outputs
        head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 1000)]
        self.layers = nn.Sequential(*layers, *head)

    def forward(self, x: Tensor, classes: Tensor) -> Tensor:
        return functional.cross_entropy(self.layers(x), classes)


def job(design: Design, setup: Setup) -> Job:
    rows, side, base = setup.pick((design.rows, 224, 64), (4, 32, 8))
    model = Resnet(base, [setup.depth(blocks) for blocks in design.depths], design.has_bottlenecks)
    model.to(memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, 0.9, weight_decay=1e-4, fused=True)
    torch.backends.cudnn.allow_tf32 = design.precision == "TF32"
    torch.backends.cuda.matmul.allow_tf32 = design.precision == "TF32"
    # A search for each new size would take far longer than the step.
    torch.backends.cudnn.benchmark = design.sizes == 1
    step = training(setup, optimizer, setup.compile(model), bf16=design.precision == "bf16")
    sides = [side + turn * 37 % 96 for turn in range(setup.pick(design.sizes, 1))]
    return Job(model, step, [(pictures(rows, s), torch.randint(1000, (rows,))) for s in sides])
