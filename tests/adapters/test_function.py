import sys
import threading

import pytest
import torch
from torch import nn

from lightning_adv import PGD, Linf
from tests.helpers import assert_same_weights, build_conv_net, copy_state_dict, generate_images

X, Y = generate_images()


@pytest.mark.parametrize(
    "wrap",
    [lambda model: model.forward, lambda model: lambda x: model(x), lambda model: lambda x: model.forward(x)],
    ids=["method", "lambda", "lambda_of_method"],
)
def test_modules_behind_function_are_unchanged(wrap):
    model = nn.Sequential(torch.ao.quantization.FakeQuantize(), build_conv_net())
    model(X)
    weights = copy_state_dict(model)
    PGD().perturb(wrap(model), X, Y, Linf(0.1, None))
    assert_same_weights(model, weights, 0)
    assert all(module.training for module in model.modules())


def test_modules_of_later_calls_are_discovered():
    members = nn.ModuleList(build_conv_net() for _ in range(16))
    weights = copy_state_dict(members)
    calls = []

    def forward(x):
        calls.append(x)
        return members[len(calls) % len(members)](x)

    PGD(steps=20, stop_at_win=False).perturb(forward, X, Y, Linf(0.1))
    assert len(calls) > len(members)
    assert_same_weights(members, weights, 0)


def test_other_threads_see_no_hook_profiler_or_mode_change():
    model = build_conv_net()
    other_model = nn.Dropout()
    observations = set()

    def observe():
        other_model(X)
        observations.add((other_model.training, len(nn.modules.module._global_forward_pre_hooks), sys.getprofile()))

    def forward(x):
        thread = threading.Thread(target=observe)
        thread.start()
        thread.join()
        return model(x)

    PGD(steps=1).perturb(forward, X, Y, Linf(0.1))
    assert observations == {(True, 0, None)}
    assert sys.getprofile() is None


def test_non_callable_model_is_rejected():
    with pytest.raises(TypeError, match="not a str"):
        PGD().perturb("resnet18", X, Y, Linf(0.1))
