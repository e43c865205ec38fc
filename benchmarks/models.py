"""The networks that the benchmarks train, with the shape of one input."""

from collections.abc import Callable
from functools import partial

import timm
from torch import Tensor, nn
from torchvision import models

from lightning_adv.networks import cifar_resnet18, small_cnn, wide_resnet


def build_small_vit() -> nn.Module:
    return timm.models.VisionTransformer(32, patch_size=4, num_classes=10, embed_dim=192, depth=6, num_heads=3)


def build_wide_mlp() -> nn.Module:
    hidden = [layer for width in (784, 2048, 2048) for layer in (nn.Linear(width, 2048), nn.ReLU())]
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(2048, 10))


def build_signal_cnn() -> nn.Module:
    widths = (4, 64), (64, 128), (128, 128)
    blocks = [(nn.Conv1d(a, b, 5, padding=2), nn.BatchNorm1d(b), nn.ReLU(), nn.MaxPool1d(2)) for a, b in widths]
    return nn.Sequential(*sum(blocks, ()), nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(128, 10))


class LSTMClassifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm = nn.LSTM(32, 256, batch_first=True)
        self.head = nn.Linear(256, 10)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.lstm(x)[0][:, -1])


MODELS: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]] = {
    "cnn": (small_cnn, (1, 28, 28)),
    "resnet18": (cifar_resnet18, (3, 32, 32)),
    "wrn": (wide_resnet, (3, 32, 32)),
    "resnet34": (lambda: models.resnet34(num_classes=10), (3, 64, 48)),
    "resnet50": (lambda: models.resnet50(num_classes=10), (3, 224, 224)),
    "vit-s16": (lambda: timm.create_model("vit_small_patch16_224", num_classes=10), (3, 224, 224)),
    "groupnorm": (lambda: models.resnet18(num_classes=10, norm_layer=partial(nn.GroupNorm, 8)), (3, 64, 64)),
    "vit": (build_small_vit, (3, 32, 32)),
    "mlp": (build_wide_mlp, (1, 28, 28)),
    "mobilenet": (lambda: models.mobilenet_v2(num_classes=10), (3, 64, 64)),
    "efficientnet": (lambda: models.efficientnet_b0(num_classes=10), (3, 64, 64)),
    "convnext": (lambda: timm.create_model("convnext_atto", num_classes=10), (3, 64, 64)),
    "densenet": (lambda: models.DenseNet(16, (4, 6, 8), 32, num_classes=10), (3, 64, 64)),
    "signal": (build_signal_cnn, (4, 512)),
    "lstm": (LSTMClassifier, (50, 32)),
}
