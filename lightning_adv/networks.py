"""Networks that a YAML file or a checkpoint can specify by name."""

import difflib
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from importlib.util import find_spec
from typing import Any

import torchvision
from torch import Tensor, nn
lazy import timm

from lightning_adv.utils.imports import require_extra
from lightning_adv.utils.validation import validate_int

__all__ = ["build_network", "cifar_resnet18", "preact_resnet", "small_cnn", "wide_resnet"]

_ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "relu": nn.ReLU,
    "silu": nn.SiLU,
    "gelu": nn.GELU,
    "elu": nn.ELU,
    "mish": nn.Mish,
    "softplus": nn.Softplus,
}
_PREACT_BLOCK_COUNTS = {10: (1, 1, 1, 1), 18: (2, 2, 2, 2), 34: (3, 4, 6, 3)}
_TIMM_PREFIX = "timm/"


def small_cnn(num_classes: int = 10, channels: int = 1, image_size: int = 28) -> nn.Module:
    """Build a network of two convolutions and two linear layers for inputs of (channels, image_size, image_size)."""
    return nn.Sequential(
        nn.Conv2d(channels, 32, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(32, 64, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(64 * (image_size // 4) ** 2, 128),
        nn.ReLU(),
        nn.Linear(128, num_classes),
    )


def cifar_resnet18(num_classes: int = 10, channels: int = 3) -> nn.Module:
    """Build a ResNet-18 with the 3 x 3 stem that is standard for 32 x 32 images."""
    network = torchvision.models.resnet18(num_classes=num_classes)
    network.conv1 = nn.Conv2d(channels, 64, 3, padding=1, bias=False)
    network.maxpool = nn.Identity()
    return network


def preact_resnet(
    num_classes: int = 10, channels: int = 3, depth: int = 18, width: int = 64, activation: str = "relu"
) -> nn.Module:
    """Build a pre-activation ResNet (He et al., 2016) for small images. The default is PreActResNet-18.

    Args:
        num_classes: Number of logits.
        channels: Number of input channels.
        depth: 10, 18 or 34.
        width: Channels of the first stage. Each of the other three stages doubles it.
        activation: `"relu"`, `"silu"`, `"gelu"`, `"elu"`, `"mish"` or `"softplus"`.
    """
    if depth not in _PREACT_BLOCK_COUNTS:
        raise ValueError(f"depth must be one of {list(_PREACT_BLOCK_COUNTS)}, got {depth!r}.")
    validate_int(width, "width", 1)
    widths = [width, width, 2 * width, 4 * width, 8 * width]
    return _build_residual_network(num_classes, channels, widths, _PREACT_BLOCK_COUNTS[depth], activation)


def wide_resnet(
    num_classes: int = 10, channels: int = 3, depth: int = 28, widen_factor: int = 10, activation: str = "relu"
) -> nn.Module:
    """Build a WideResNet (Zagoruyko and Komodakis, 2016) for small images. The default is WRN-28-10.

    Args:
        num_classes: Number of logits.
        channels: Number of input channels.
        depth: `6 * n + 4` for `n` blocks in each of the three stages.
        widen_factor: Multiplier of the stages' 16, 32 and 64 channels.
        activation: As for `preact_resnet`.
    """
    block_count, remainder = divmod(validate_int(depth, "depth", 10) - 4, 6)
    if remainder:
        raise ValueError(f"depth must be 6 * n + 4, such as 16, 28 or 34, got {depth}.")
    validate_int(widen_factor, "widen_factor", 1)
    widths = [16, 16 * widen_factor, 32 * widen_factor, 64 * widen_factor]
    return _build_residual_network(num_classes, channels, widths, [block_count] * 3, activation)


class _PreActivationBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, stride: int, activation: Callable[[], nn.Module]) -> None:
        super().__init__()
        self.preactivation = nn.Sequential(nn.BatchNorm2d(in_channels), activation())
        self.residual = nn.Sequential(
            nn.Conv2d(in_channels, out_channels, 3, stride, padding=1, bias=False),
            nn.BatchNorm2d(out_channels),
            activation(),
            nn.Conv2d(out_channels, out_channels, 3, padding=1, bias=False),
        )
        self.projection = None
        if stride != 1 or in_channels != out_channels:
            self.projection = nn.Conv2d(in_channels, out_channels, 1, stride, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        activated = self.preactivation(x)
        shortcut = x if self.projection is None else self.projection(activated)
        return self.residual(activated) + shortcut


def _build_residual_network(
    num_classes: int, channels: int, widths: Sequence[int], block_counts: Sequence[int], activation: str
) -> nn.Module:
    """`widths` holds the channel count of the stem and then that of each stage."""
    activation_class = _ACTIVATIONS.get(str(activation).lower())
    if activation_class is None:
        raise ValueError(f"activation must be one of {list(_ACTIVATIONS)}, got {activation!r}.")
    layers = OrderedDict[str, nn.Module](stem=nn.Conv2d(channels, widths[0], 3, padding=1, bias=False))
    for stage, block_count in enumerate(block_counts, 1):
        width = widths[stage]
        blocks = [_PreActivationBlock(widths[stage - 1], width, 1 if stage == 1 else 2, activation_class)]
        blocks += [_PreActivationBlock(width, width, 1, activation_class) for _ in range(block_count - 1)]
        layers[f"stage{stage}"] = nn.Sequential(*blocks)
    layers["pool"] = nn.Sequential(
        nn.BatchNorm2d(widths[-1]), activation_class(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    )
    layers["head"] = nn.Linear(widths[-1], num_classes)
    return nn.Sequential(layers)


_BUILDERS: dict[str, Callable[..., nn.Module]] = {
    builder.__name__: builder for builder in (small_cnn, cifar_resnet18, preact_resnet, wide_resnet)
}


def build_network(config: Mapping[str, Any]) -> nn.Module:
    """Build the network `config["name"]`, passing the other entries as keyword arguments.

    The name is looked up in this module, then in torchvision, then in timm. The prefix `timm/` selects timm's model
    where torchvision has one of the same name. The entries `mean` and `std`, with one value per channel, prepend that
    normalization to the network.

    Examples:
        >>> build_network({"name": "small_cnn", "num_classes": 3})[-1]
        Linear(in_features=128, out_features=3, bias=True)
    """
    options = dict(config)
    builder = _find_builder(str(options.pop("name", None)).lower())
    mean = options.pop("mean", None)
    std = options.pop("std", None)
    if (mean is None) != (std is None):
        raise ValueError(f"Pass both mean and std, or neither; got mean={mean} and std={std}.")
    network = builder(**options)
    return network if mean is None else nn.Sequential(torchvision.transforms.Normalize(mean, std), network)


def _find_builder(name: str) -> Callable[..., nn.Module]:
    if name in _BUILDERS:
        return _BUILDERS[name]
    known_names = torchvision.models.list_models(torchvision.models)
    if name in known_names:
        return partial(torchvision.models.get_model, name)
    timm_name = name.removeprefix(_TIMM_PREFIX)
    if timm_name != name or find_spec("timm"):
        with require_extra("timm"):
            if timm.is_model(timm_name):
                return partial(timm.create_model, timm_name)
        known_names += timm.list_models()
    similar_names = difflib.get_close_matches(timm_name, {*_BUILDERS, *known_names})
    raise ValueError(
        f"Unknown network {name!r}. Use one of {list(_BUILDERS)}, a torchvision model such as 'resnet50', or a timm "
        f"model if timm is installed. Similar names: {similar_names}."
    )
