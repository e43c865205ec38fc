"""In 16 bits, an attack can silently fail to move."""

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy

from lightning_adv import L2, PGD, Linf, methods
from lightning_adv.backends.loss_scaling import forward_with_loss_scaling
from lightning_adv.callbacks import AdversarialTraining
from lightning_adv.maximization.objective import compute_score_and_gradient
from tests.helpers import build_loader, generate_images
from tests.integration.distributed.features import FSDP2, get_scaler_options
from tests.integration.distributed.helpers import (
    STRATEGIES,
    Module,
    build_distributed_trainer,
    get_memory_options,
    select_cases,
)


def build_two_class_network(logit_gap):
    """The first logit is a constant, about `logit_gap` above the second, whose weights give the worst delta."""
    torch.manual_seed(0)
    net = nn.Sequential(nn.Flatten(), nn.Linear(72, 2))
    net[1].bias.data = torch.tensor([logit_gap / 2, -logit_gap / 2])
    net[1].weight.data[0] = 0
    return net


def get_worst_delta(threat):
    direction = build_two_class_network(0)[1].weight.detach()[1]
    return 0.1 * (direction.sign() if threat is Linf else direction / direction.norm())


def get_first_deltas(strategy, precision, method, logit_gap, threat=Linf):
    """Return the first batch's perturbations. A dtype for `precision` selects FSDP2's precision policy."""
    actual = []
    module = Module(build_two_class_network(logit_gap))

    class RecordingMethod(method):
        def perturb(self, step):
            point = super().perturb(step)
            actual.append((point.float() - step.batch.x.float()).flatten(1))
            return point

    options = get_scaler_options(strategy, 256) if precision == "16-mixed" else {"precision": precision}
    if isinstance(precision, torch.dtype):
        options = {}
        module.sharding = {"mp_policy": MixedPrecisionPolicy(precision)}
    callback = AdversarialTraining(
        threat(0.1, None), PGD(steps=4, random_start=False), RecordingMethod(), **get_memory_options(strategy)
    )
    build_distributed_trainer(strategy, callback, **options).fit(
        module, build_loader(generate_images(32)[0], torch.zeros(32).long(), batch_size=32)
    )
    return actual[0]


def select_precision_cases(mixed, true, policy):
    all_cases = [(strategy, item) for strategy in ("none", *STRATEGIES) for item in (mixed, true)]
    all_cases += [(strategy, policy) for strategy in FSDP2]
    return select_cases(all_cases, [("none", mixed), ("none", true), ("fsdp2", policy)])


FLOAT16 = select_precision_cases("16-mixed", "16-true", torch.float16)
BFLOAT16 = select_precision_cases("bf16-mixed", "bf16-true", torch.bfloat16)


@pytest.mark.parametrize("threat", [Linf, L2])
@pytest.mark.parametrize(("strategy", "precision"), FLOAT16, ids=str)
def test_float16_preserves_gradient_of_confident_examples(two_ranks, strategy, precision, threat):
    arguments = strategy, precision, methods.Madry, 20, threat
    actual = get_first_deltas(*arguments) if strategy == "none" else two_ranks(get_first_deltas, *arguments)[0]
    rounding = 1e-3 if precision == "16-true" else 2e-5  # Inputs in float16 are up to 2 ** -10 apart.
    torch.testing.assert_close(actual, get_worst_delta(threat).expand_as(actual), rtol=0, atol=rounding)


def test_loss_scaling_preserves_representable_gradient():
    net = build_two_class_network(2)
    x, _ = generate_images(8)
    expected = net(x).softmax(1)[:, 1:] * net[1].weight[1]
    net.half()

    def loss(point):
        return -forward_with_loss_scaling(lambda point: net(point).float(), point).log_softmax(1)[:, 0]

    _, actual = compute_score_and_gradient(loss, x.half())
    torch.testing.assert_close(actual.float().flatten(1), expected, rtol=0.01, atol=1e-6)


@pytest.mark.parametrize(("strategy", "precision"), FLOAT16 + BFLOAT16, ids=str)
def test_trades_escapes_start_whose_logits_round_to_clean_logits(two_ranks, strategy, precision):
    arguments = strategy, precision, methods.TRADES, 8
    actual = get_first_deltas(*arguments) if strategy == "none" else two_ranks(get_first_deltas, *arguments)[0]
    # The divergence grows in both directions.
    assert (actual @ get_worst_delta(Linf)).abs().min() > 0.9 * get_worst_delta(Linf).square().sum()


def record_parameter_dtypes(strategy):
    dtypes = set()

    class Scale(nn.Module):
        def __init__(self):
            super().__init__()
            self.uncast = nn.Parameter(torch.ones(2))
            self.cast = nn.Parameter(torch.ones(2))

        def forward(self, x):
            dtypes.add((self.training, self.uncast.dtype, self.cast.dtype))
            return x * self.uncast.to(x.dtype) * self.cast

    scale = Scale()
    module = Module(nn.Sequential(*build_two_class_network(2), scale))
    policy = MixedPrecisionPolicy(torch.bfloat16, param_dtype_override_fn={scale.uncast: torch.float32}.get)
    module.sharding = {"mp_policy": policy}
    callback = AdversarialTraining(Linf(0.1, None), PGD(steps=2), **get_memory_options(strategy))
    build_distributed_trainer(strategy, callback).fit(
        module, build_loader(generate_images(32)[0], torch.zeros(32).long(), batch_size=32)
    )
    return dtypes


@pytest.mark.parametrize("strategy", FSDP2)
def test_attack_respects_param_dtype_override(two_ranks, strategy):
    expected = {(mode, torch.float32, torch.bfloat16) for mode in (False, True)}
    assert two_ranks(record_parameter_dtypes, strategy)[0] == expected
