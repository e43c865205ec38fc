import pytest
import torch
from torch import nn

from lightning_adv.networks import build_network


@pytest.mark.parametrize(
    ("config", "expected_count"),
    [
        # The parameter counts of the published architectures on CIFAR-10.
        ({"name": "wide_resnet"}, 36_479_194),
        ({"name": "wide_resnet", "depth": 34}, 46_160_474),
        ({"name": "preact_resnet"}, 11_172_170),
        ({"name": "cifar_resnet18"}, 11_173_962),
    ],
)
def test_parameter_count_matches_published_architecture(config, expected_count):
    with torch.device("meta"):
        network = build_network(config)
        assert network(torch.empty(2, 3, 32, 32)).shape == (2, 10)
    assert sum(parameter.numel() for parameter in network.parameters()) == expected_count


@pytest.mark.parametrize("config", [{"name": "wide_resnet", "widen_factor": 1}, {"name": "preact_resnet", "width": 2}])
def test_activation_replaces_every_relu(config):
    network = build_network(config | {"depth": 10, "activation": "SiLU", "channels": 1, "num_classes": 3})
    module_types = {type(module) for module in network.modules()}
    assert nn.SiLU in module_types
    assert nn.ReLU not in module_types
    assert network(torch.rand(2, 1, 12, 12)).shape == (2, 3)


@pytest.mark.parametrize(
    ("name", "package"), [("resnet18", "torchvision"), ("timm/resnet18", "timm"), ("resnet10t", "timm")]
)
def test_name_resolves_to_torchvision_before_timm(name, package):
    with torch.device("meta"):
        network = build_network({"name": name, "num_classes": 3})
    assert type(network).__module__.startswith(package)
    assert network.fc.out_features == 3


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"name": "wide_resnt"}, r"Unknown network 'wide_resnt'.*small_cnn.*Similar names: \['wide_resnet'"),
        ({"name": "wide_resnet", "depth": 30}, r"6 \* n \+ 4.*got 30"),
        ({"name": "preact_resnet", "depth": 50}, "got 50"),
        ({"name": "preact_resnet", "activation": "swish"}, "silu.*got 'swish'"),
        ({"name": "small_cnn", "mean": [0.5]}, "both mean and std"),
    ],
)
def test_invalid_config_raises(config, message):
    with pytest.raises(ValueError, match=message):
        build_network(config)
