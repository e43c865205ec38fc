"""Each private name of Lightning and torch that a compat module uses. A failure identifies what has changed."""

import inspect

import lightning as L
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import init_device_mesh
from torch.utils.data import DataLoader

from lightning_adv.callbacks import lightning_compat
from lightning_adv.callbacks.strategies import fsdp_compat
from lightning_adv.utils.torch_compat import (
    copy_without_tensors,
    get_local_buffers,
    get_local_parameters,
    is_batch_norm,
    override_parameters,
)
from tests.helpers import PlainModule, build_loader, build_trainer
from tests.integration.distributed.helpers import build_distributed_trainer


def test_disable_inference_mode_covers_validate_and_test():
    modes = []

    class ModeRecorder(PlainModule):
        def test_step(self, batch, batch_idx):
            modes.append(torch.is_inference_mode_enabled())

        validation_step = test_step

    trainer = build_trainer(limit_test_batches=1, limit_val_batches=1)
    trainer.test(ModeRecorder(), build_loader(), verbose=False)
    with lightning_compat.disable_inference_mode(trainer):
        trainer.test(ModeRecorder(), build_loader(), verbose=False)
        trainer.validate(ModeRecorder(), build_loader(), verbose=False)
    assert modes == [True, False, False]


@pytest.mark.parametrize("has_validation", [True, False])
def test_has_validation_data_is_valid_in_setup(has_validation):
    class SetupProbe(L.Callback):
        def setup(self, trainer, module, stage):
            self.has_data = lightning_compat.has_validation_data(trainer)

    build_trainer(probe := SetupProbe(), max_steps=1).fit(
        PlainModule(), build_loader(), build_loader() if has_validation else None
    )
    assert probe.has_data == has_validation


def test_prepare_batch_for_step_applies_cast_and_transfer_hooks():
    first = next(iter(build_loader()))

    class TransferHookModule(PlainModule):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            return [batch[0] + 1, batch[1]]

        def on_after_batch_transfer(self, batch, dataloader_idx):
            return [batch[0] * 2, batch[1]]

        def training_step(self, batch, batch_idx):
            actual = lightning_compat.prepare_batch_for_step(self.trainer, self, first)
            torch.testing.assert_close(actual, batch, rtol=0, atol=0)
            return super().training_step(batch, batch_idx)

    trainer = build_trainer(precision="64-true", max_steps=1)
    trainer.fit(TransferHookModule(), build_loader())
    assert trainer.global_step == 1


@pytest.mark.parametrize("package", [L.pytorch, pytorch_lightning])
def test_sigterm_patches_target_methods_that_lightning_calls(package):
    trainer = build_trainer(package=package)
    connector = trainer._signal_connector
    loop = trainer.fit_loop
    assert "self._sigterm_notifier_fn" in inspect.getsource(connector.register_signal_handlers)
    assert "self._broadcast_sigterm_tensor()" in inspect.getsource(loop.epoch_loop.advance)
    assert "self.on_run_end()" in inspect.getsource(loop.run)
    with lightning_compat.replace_sigterm_handling(trainer, print, input):
        assert connector._sigterm_notifier_fn is print
        assert loop.epoch_loop._broadcast_sigterm_tensor is input
    assert "_sigterm_notifier_fn" not in vars(connector)
    assert isinstance(lightning_compat.mark_sigterm_received(trainer), SIGTERMException) == (package is L.pytorch)
    assert trainer.received_sigterm


def test_replace_batch_sampler_works_with_persistent_workers():
    original = DataLoader(range(4), 2, num_workers=1, persistent_workers=True, multiprocessing_context="fork")
    assert [item.tolist() for item in original] == [[0, 1], [2, 3]]
    assert [item.tolist() for item in lightning_compat.replace_batch_sampler(original, [[3], [1, 0]])] == [[3], [1, 0]]
    assert [item.tolist() for item in original] == [[0, 1], [2, 3]]


def test_override_parameters_changes_attribute_lookup():
    layer = nn.Linear(2, 2)
    other = torch.ones(2, 2)
    with override_parameters(layer, get_local_parameters(layer) | {"weight": other}):
        assert layer.weight is other
    assert layer.weight is get_local_parameters(layer)["weight"] is not other


def test_is_batch_norm_covers_all_variants():
    classes = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm, nn.InstanceNorm2d, nn.LayerNorm
    assert [is_batch_norm(cls(2)) for cls in classes] == [True] * 4 + [False] * 2
    assert is_batch_norm(nn.LazyBatchNorm2d())


def test_copy_without_tensors_shares_no_table():
    layer = nn.BatchNorm1d(2, eps=0.5, track_running_stats=False)
    assert get_local_buffers(layer) == dict.fromkeys(["running_mean", "running_var", "num_batches_tracked"])
    copy = copy_without_tensors(layer)
    assert (type(copy), copy.eps, copy.state_dict()) == (nn.BatchNorm1d, 0.5, {})
    copy.weight = copy.running_mean = torch.zeros(2)
    assert (layer.weight.tolist(), layer.running_mean) == ([1, 1], None)


def check_fsdp_internals():
    build_distributed_trainer("ddp").strategy.setup_environment()
    net = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3, bias=False))
    net[1].weight = net[0].weight
    net[0].bias.requires_grad_(False)
    full_weights = [weight.detach().clone() for weight in net.parameters()]
    wrapper = FullyShardedDataParallel(net, device_id=torch.device("cpu"), use_orig_params=True)
    wrapper.check_is_root()
    layout = fsdp_compat.read_flat_layout(wrapper)
    assert layout.is_sharded
    assert list(map(id, layout.optimizer_parameters)) == list(map(id, net.parameters()))
    assert fsdp_compat.get_module_paths(nn.Sequential(wrapper))[net[1]] == "0.1"
    assert layout.refs == [[(net[0], "weight"), (net[1], "weight")], [(net[0], "bias")]]
    torch.distributed.all_gather(shards := [torch.empty_like(layout.local_shard) for _ in range(2)], layout.local_shard)
    for view, weight in zip(layout.views, full_weights, strict=True):
        assert torch.equal(torch.cat(shards).as_strided(view.shape, view.stride(), view.storage_offset()), weight)

    policy = MixedPrecisionPolicy(torch.float32)
    calls = []
    layer = fully_shard(nn.Linear(3, 3), mesh=init_device_mesh("cpu", (2,)), mp_policy=policy)
    assert fsdp_compat.get_precision_policy(layer) == policy
    hooks = (lambda *_: calls.append("before")), (lambda *_: calls.append("after"))
    with (
        fsdp_compat.replace_fsdp2_hooks(layer, *hooks),
        override_parameters(layer, {"weight": full_weights[0], "bias": None}),
    ):
        assert torch.equal(layer(torch.eye(3)), full_weights[0].T)
    assert calls == ["before", "after"]
    assert {"_pre_forward", "_post_forward"} <= set(dir(layer._get_fsdp_state()))
    assert layer(torch.eye(3)).shape == (3, 3)


def test_fsdp_layout_and_fsdp2_hooks_match_torch(two_ranks):
    two_ranks(check_fsdp_internals)
