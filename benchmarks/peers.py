"""PGD from other libraries, each called as documented, with the same epsilon, step count and step size."""

import sys
from collections.abc import Callable
from contextlib import nullcontext
from unittest.mock import MagicMock

import torch
from torch import Tensor, nn

from lightning_adv.backends.hardware import has_native_bfloat16

Perturb = Callable[[Tensor, Tensor], Tensor]


def build_torchattacks(net: nn.Module, shape: tuple[int, ...], eps: float, steps: int) -> Perturb:
    from torchattacks import PGD

    return PGD(net, eps=eps, alpha=2.5 * eps / steps, steps=steps, random_start=True)


def build_tuned_torchattacks(net: nn.Module, shape: tuple[int, ...], eps: float, steps: int) -> Perturb:
    """torchattacks with a channels-last model and input, and bfloat16 autocast where the device has it natively."""
    has_bfloat16 = has_native_bfloat16(next(net.parameters()).device)
    memory_format = torch.channels_last if len(shape) == 3 else torch.preserve_format
    attack = build_torchattacks(net.to(memory_format=memory_format), shape, eps, steps)

    def perturb(x: Tensor, y: Tensor) -> Tensor:
        with torch.autocast(x.device.type, torch.bfloat16) if has_bfloat16 else nullcontext():
            return attack(x.to(memory_format=memory_format), y)

    return perturb


def build_foolbox(net: nn.Module, shape: tuple[int, ...], eps: float, steps: int) -> Perturb:
    import foolbox

    model = foolbox.PyTorchModel(net, bounds=(0, 1), device=next(net.parameters()).device)
    attack = foolbox.attacks.LinfPGD(rel_stepsize=2.5 / steps, steps=steps)
    return lambda x, y: attack(model, x, y, epsilons=eps)[1]


def build_art(net: nn.Module, shape: tuple[int, ...], eps: float, steps: int) -> Perturb:
    from art.attacks.evasion import ProjectedGradientDescentPyTorch
    from art.estimators.classification import PyTorchClassifier

    model = PyTorchClassifier(net, nn.CrossEntropyLoss(), shape, 10, clip_values=(0, 1))
    attack = ProjectedGradientDescentPyTorch(
        model, eps=eps, eps_step=2.5 * eps / steps, max_iter=steps, num_random_init=1, verbose=False
    )

    def perturb(x: Tensor, y: Tensor) -> Tensor:
        attack.set_params(batch_size=len(x))
        return torch.from_numpy(attack.generate(x.cpu().numpy(), y.cpu().numpy())).to(x.device)

    return perturb


def build_adv_lib(net: nn.Module, shape: tuple[int, ...], eps: float, steps: int) -> Perturb:
    # It imports visdom for an optional logger, and visdom no longer builds.
    sys.modules.setdefault("visdom", MagicMock())
    from adv_lib.attacks import pgd_linf

    return lambda x, y: pgd_linf(net, x, y, eps, steps=steps, relative_step_size=2.5 / steps)


PEERS = {
    "torchattacks": build_torchattacks,
    "torchattacks-tuned": build_tuned_torchattacks,
    "Foolbox": build_foolbox,
    "ART": build_art,
    "adv-lib": build_adv_lib,
}
