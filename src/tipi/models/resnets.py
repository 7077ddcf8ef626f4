"""Residual networks for 32x32 images, with the key names of their published checkpoints."""

from collections import OrderedDict
from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn import functional as F


def _conv(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Conv2d:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2, bias=False)
    nn.init.kaiming_normal_(conv.weight, mode="fan_out", nonlinearity="relu")
    return conv


class PaddedShortcut(nn.Module):
    """Option A of He et al. 2016: every second pixel, between new channels of zeros."""

    def __init__(self, added: int) -> None:
        super().__init__()
        self.added = added

    def forward(self, x: Tensor) -> Tensor:
        return F.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, self.added // 2, self.added // 2))


class BasicBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, projection: bool) -> None:
        super().__init__()
        stride = 1 if inputs == outputs else 2
        self.conv1 = _conv(inputs, outputs, 3, stride)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = _conv(outputs, outputs, 3)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.downsample: nn.Module
        if stride == 1:
            self.downsample = nn.Identity()
        elif projection:
            self.downsample = nn.Sequential(_conv(inputs, outputs, 1, 2), nn.BatchNorm2d(outputs))
        else:
            self.downsample = PaddedShortcut(outputs - inputs)

    def forward(self, x: Tensor) -> Tensor:
        y = self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x)))))
        return F.relu(y + self.downsample(x))


class WideBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.bn1 = nn.BatchNorm2d(inputs)
        self.conv1 = _conv(inputs, outputs, 3, stride)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.conv2 = _conv(outputs, outputs, 3)
        self.convShortcut = None if inputs == outputs else _conv(inputs, outputs, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        activated = F.relu(self.bn1(x))
        y: Tensor = self.conv2(F.relu(self.bn2(self.conv1(activated))))
        skip: Tensor = x if self.convShortcut is None else self.convShortcut(activated)
        return y + skip


def resnet(
    classes: int, head: str, *, blocks: Sequence[int], width: int, projection: bool
) -> nn.Sequential:
    """He et al. 2016: a 3x3 stem, then stages that each double the width and halve the size."""
    layers = OrderedDict[str, nn.Module](
        conv1=_conv(3, width, 3), bn1=nn.BatchNorm2d(width), relu=nn.ReLU()
    )
    for stage, count in enumerate(blocks):
        inputs, width = width, width * 2 if stage else width
        layers[f"layer{stage + 1}"] = nn.Sequential(
            *(BasicBlock(width if i else inputs, width, projection) for i in range(count))
        )
    return _with_head(layers, head, width, classes)


def wide_resnet(classes: int, head: str, *, depth: int, widen: int) -> nn.Sequential:
    """Zagoruyko and Komodakis 2016, without dropout."""
    width = 16
    layers = OrderedDict[str, nn.Module](conv1=_conv(3, width, 3))
    for group, stride in enumerate((1, 2, 2)):
        inputs, width = width, 16 * widen * 2**group
        blocks = [WideBlock(inputs, width, stride)]
        blocks += [WideBlock(width, width, 1) for _ in range((depth - 4) // 6 - 1)]
        group_layers = OrderedDict[str, nn.Module](layer=nn.Sequential(*blocks))
        layers[f"block{group + 1}"] = nn.Sequential(group_layers)
    layers.update(bn1=nn.BatchNorm2d(width), relu=nn.ReLU())
    return _with_head(layers, head, width, classes)


def _with_head(
    layers: OrderedDict[str, nn.Module], head: str, width: int, classes: int
) -> nn.Sequential:
    layers.update(pool=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten())
    layers[head] = nn.Linear(width, classes)
    return nn.Sequential(layers)
