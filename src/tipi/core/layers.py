"""Finding a model's norm layers, its head, and the parameters that learn."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.conv import _ConvNd

from tipi.common.errors import TipiError

# Libraries write norm layers with no common base class (FrozenBatchNorm2d, LlamaRMSNorm,
# timm's RmsNorm), but they all say so in the name.
_NORM = re.compile(r"Norm(?![a-z])")
# What SAR leaves frozen: a ResNet's last stage, and a ViT's last three blocks and final norm.
_DEEP = re.compile(
    r"(^|\.)(layer4|(blocks\.|layers?\.|encoder_layer_)(9|10|11))\."
    r"|(^|^model\.|^vit\.|^encoder\.)(norm|fc_norm|layernorm|ln)\.\w+$"
)

QUANTIZED = "the model is quantised; adapt the float model, and quantise adapter.export()"


def is_norm(layer: nn.Module) -> bool:
    named = any(_NORM.search(kind.__name__) for kind in type(layer).__mro__)
    return named and not isinstance(layer, nn.Linear | _ConvNd) and not is_quantized(layer)


def is_quantized(layer: nn.Module) -> bool:
    return ".quantized." in type(layer).__module__


def has_statistics(layer: nn.Module) -> bool:
    moments = (getattr(layer, name, None) for name in ("running_mean", "running_var"))
    return is_norm(layer) and all(isinstance(moment, Tensor) for moment in moments)


def lacks_statistics(layer: nn.Module) -> bool:
    """A BatchNorm that always normalises with the batch's own."""
    return isinstance(layer, _BatchNorm) and not has_statistics(layer)


def find_head(model: nn.Module) -> nn.Module | None:
    """The last linear or convolutional layer, which is taken to give the outputs."""
    layers = [
        layer
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear | _ConvNd) and not name.lower().startswith("aux")
    ]
    return layers[-1] if layers else None


def choose_parameters(model: nn.Module, choice: str | Sequence[str]) -> list[str]:
    """Name the parameters meant by "norm", "shallow-norm", "features", or glob patterns."""
    parameters = dict(model.named_parameters())
    if choice in ("norm", "shallow-norm"):
        names = [
            name for name in parameters if is_norm(model.get_submodule(name.rpartition(".")[0]))
        ]
        shallow = [name for name in names if not _DEEP.search(name)]
        return shallow if choice == "shallow-norm" and shallow else names
    if choice == "features":
        head = find_head(model)
        frozen = set(head.parameters() if head else ())  # by identity: a head may be tied
        return [name for name, parameter in parameters.items() if parameter not in frozen]
    patterns = [choice] if isinstance(choice, str) else choice
    if unmatched := [p for p in patterns if not any(fnmatchcase(name, p) for name in parameters)]:
        raise TipiError(
            f"no parameter of the model matches {unmatched}; use 'norm', 'features', "
            f"or patterns over names such as {next(iter(parameters), 'layer1.*')!r}"
        )
    return [name for name in parameters if any(fnmatchcase(name, p) for p in patterns)]
