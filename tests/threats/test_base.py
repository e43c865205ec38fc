import json
import math
import pickle
from collections import Counter

import pytest
import torch
from scipy import stats
from torch.overrides import TorchFunctionMode

from lightning_adv import L0, L1, L2, Linf, PatchThreat, Spatial, Threat, UnionThreat
from lightning_adv.attacks import Attack

NORMALIZATION = {"mean": (0.4, 0.6), "std": (0.2, 0.5)}
THREATS = [
    Linf(torch.tensor([0.5, 0.25]).view(2, 1, 1), (-1, [2, 3]), **NORMALIZATION),
    L2(0.5),
    L1(2, None),
    L0(3, unit="feature"),
    PatchThreat((2, 3), **NORMALIZATION),
    Spatial("10", 1),
    UnionThreat([Linf(0.1, bits=8), L0(2, bits=8)]),
]
each_threat = pytest.mark.parametrize("threat", THREATS, ids=lambda threat: type(threat).__name__)


class CallCounter(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.counts[function.__name__] += 1
        return function(*args, **(kwargs or {}))


@each_threat
def test_threat_survives_json_and_pickle(threat):
    threat.around(torch.zeros(1, 2, 4, 4))
    for copy in (Threat.from_config(json.loads(json.dumps(threat.to_config()))), pickle.loads(pickle.dumps(threat))):
        assert copy == threat != threat.scaled(2)
        assert hash(copy) == hash(threat)


def test_config_of_released_threats_is_unchanged():
    assert list(Linf(0.5).to_config().items()) == [
        *{"name": "Linf", "eps": 0.5, "bounds": [0, 1], "mean": None, "std": None, "per": None}.items()
    ]
    assert list(Spatial().to_config()) == ["name", "bounds", "mean", "std", "degrees", "shift"]


def test_threat_is_immutable():
    radii = torch.tensor([0.5, 0.25])
    threat = Linf(radii)
    radii += 1
    assert threat.eps.tolist() == [0.5, 0.25]
    assert len({L2(1), L2(1.0), L1(1)}) == 2
    with pytest.raises(AttributeError):
        threat.eps = 1


@each_threat
def test_default_attacks_apply_to_their_threat(threat):
    for member in threat.members:
        stages = [stage.attack for stage in member.evaluation_attacks]
        for config in (member.training_attack, member.validation_attack, *stages):
            assert issubclass(member.region_type, Attack.from_config(config).region_types)


@each_threat
def test_later_batches_cost_one_host_read_and_no_transfer(threat):
    x = torch.zeros(3, 2, 4, 4)
    threat.around(x)
    with CallCounter() as counter:
        threat.around(x)
    synchronizing = {"tolist", "item", "__bool__", "__float__", "to", "tensor", "as_tensor"}
    assert {name: count for name, count in counter.counts.items() if name in synchronizing} == {"tolist": 1}


def test_constants_cached_in_inference_mode_support_autograd():
    threat = Linf(0.1, **NORMALIZATION)
    with torch.inference_mode():
        threat.around(torch.zeros(1, 2))
    x = torch.zeros(1, 2, requires_grad=True)
    threat.denormalise(x).sum().backward()
    assert x.grad[0].tolist() == pytest.approx(NORMALIZATION["std"])


def test_unchecked_value_outside_bounds_moves_only_toward_them():
    region = Linf(0.25).around(torch.tensor([[1.5, -0.5]]), check_bounds=False)
    assert region.project(torch.full((1, 2), 9.0)).tolist() == [[1.5, -0.25]]
    with pytest.raises(ValueError, match="NaN or infinity"):
        Linf(0.25).around(torch.tensor([[math.nan]]), check_bounds=False)


@pytest.mark.parametrize(("normal", "distribution"), [(False, "uniform"), (True, "norm")])
def test_keyed_noise_has_its_distribution_and_is_independent_of_the_batch(normal, distribution):
    region = L2(1).around(torch.zeros(3, 5000))
    region.noise_keys = torch.tensor([7, 8, 10**12])
    noise = region.noise(torch.Generator().manual_seed(0), normal=normal)
    assert stats.kstest(noise[1], distribution).pvalue > 0.01
    assert torch.equal(region[1:].noise(torch.Generator().manual_seed(0), normal=normal), noise[1:])


@pytest.mark.parametrize(
    ("create", "message"),
    [
        (lambda: Linf(1, bounds=(1, 0)), "low <= high"),
        (lambda: Linf(1, bounds=1), "a pair"),
        (lambda: Linf(1, mean=0.5), "both mean= and std="),
        (lambda: Linf(1, mean=0, std=0), "std above 0"),
        (lambda: Linf(1, **NORMALIZATION).around(torch.zeros(1, 3, 2)), "one per channel"),
        (lambda: Linf(1, **NORMALIZATION).around(torch.full((1, 2, 2), 9.0)), "after undoing mean="),
        (lambda: Linf(1).around(torch.tensor([[-2.0, 3.0]])), r"\[-2, 3\] is outside the threat's bounds"),
        (lambda: Linf(1, (0, [5, 1])).around(torch.tensor([[2.0, 2.0]])), "outside the threat's bounds"),
        (lambda: Linf(1).around(torch.zeros(0, 3)), "at least one example"),
        (lambda: Threat.from_config({"name": "l3", "eps": 1}), "L0, L1, L2, Linf, PatchThreat"),
    ],
)
def test_invalid_setting_or_batch_raises(create, message):
    with pytest.raises(ValueError, match=message):
        create()
