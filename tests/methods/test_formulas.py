import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.nn import functional as F

from lightning_adv import L1, L2, Linf, methods
from tests.helpers import (
    PlainModule,
    assert_same_weights,
    build_loader,
    build_trainer,
    copy_state_dict,
    generate_images,
)
from tests.methods import reference
from tests.methods.cases import CASES, TOLERANCE, build_double_trainer, build_training_callback, parametrize_methods
from tests.methods.reference import Module


class LossRecorder(L.Callback):
    def __init__(self):
        self.values = []

    def on_before_backward(self, trainer, module, loss):
        self.values.append(loss.item())


@parametrize_methods
def test_losses_and_weights_match_reference_and_resume_exactly(method, build_reference):
    expected = build_reference().fit()
    module = Module()
    losses = LossRecorder()
    build_double_trainer(
        build_training_callback(method),
        losses,
        ModelCheckpoint(".", "{epoch}", save_top_k=-1),
        enable_checkpointing=True,
    ).fit(module)
    assert losses.values == pytest.approx(expected.losses, abs=TOLERANCE)
    assert_same_weights(module.net, expected.net, TOLERANCE)
    resumed = Module()
    build_double_trainer(build_training_callback(method)).fit(resumed, ckpt_path="epoch=1.ckpt", weights_only=True)
    assert_same_weights(resumed, module, 0)


def test_references_differ_on_test_data():
    fits = {name: build_reference().fit() for name, (_, build_reference) in CASES.items()}
    weights = torch.stack([fit.net[-1].weight.flatten() for fit in fits.values()])
    assert torch.pdist(weights, p=torch.inf).min() > 100 * TOLERANCE
    assert fits["MMA"].categories == {"misclassified", "near", "far"}
    assert min(fits["InstanceAdaptive"].radii.values()) < 1 < max(fits["InstanceAdaptive"].radii.values())


def test_config_round_trip():
    for method, _ in CASES.values():
        assert methods.Method.from_config(method.to_config()) == method


@pytest.mark.parametrize("threat", [Linf(0.2, None), L2(1.0, None, mean=0.0, std=2.0), L1(3.0, None)], ids=str)
def test_mma_finds_margins_of_linear_classifier(threat):
    x, _ = generate_images(shape=(20,))
    module = PlainModule(nn.Linear(20, 2), lr=0)
    callback = build_training_callback(methods.MMA(max_radius=10), threat)
    with torch.no_grad():
        logits = module(x)
        normal = module.net.weight[1] - module.net.weight[0]
        dual = {1: torch.inf, 2: 2, torch.inf: 1}[threat.order]
        margins = (logits[:, 1] - logits[:, 0]).abs() / normal.norm(dual) * (threat.std or 1) / threat.eps
    build_trainer(callback, max_epochs=2).fit(module, build_loader(x, logits.argmax(1)))
    torch.testing.assert_close(callback.state_dict()["method"]["radius_shares"], margins, rtol=0, atol=10.5 / 2**10)


def test_mart_with_one_logit_equals_mart_with_two():
    class BinaryModule(PlainModule):
        def training_step(self, batch, batch_idx):
            return F.binary_cross_entropy_with_logits(self(batch[0])[:, 0], batch[1].double())

    class ZeroPaddedModule(PlainModule):
        def forward(self, x):
            return F.pad(self.net(x), (1, 0))

    fits = []
    for cls in (BinaryModule, ZeroPaddedModule):
        torch.manual_seed(0)
        fits.append(cls(nn.Linear(5, 1)))
        build_double_trainer(build_training_callback(methods.MART())).fit(
            fits[-1], build_loader(*generate_images(classes=2, shape=(5,)))
        )
    assert_same_weights(*fits, 1e-10)


def test_advprop_stores_auxiliary_tensors_in_callback_state():
    auxiliary = reference.AdvProp().fit().auxiliary
    module = Module()
    callback = build_training_callback(methods.AdvProp())
    trainer = build_double_trainer(callback)
    trainer.fit(module)
    trainer.save_checkpoint("last.ckpt")
    state = callback.state_dict()["method"]
    assert_same_weights({key.removeprefix("twin/net.1."): value for key, value in state.items()}, auxiliary, TOLERANCE)
    assert_same_weights(Module.load_from_checkpoint("last.ckpt", weights_only=True).double(), module, 0)
    assert copy_state_dict(module).keys() == copy_state_dict(Module()).keys()


@pytest.mark.parametrize(("name", "frozen"), [("advprop-0.2", False), ("advprop-0.2-two-ranks", True)])
def test_checkpoint_with_auxiliary_parameters_in_optimizer_resumes(request, name, frozen):
    path = request.config.rootpath / f"tests/stored/{name}.ckpt"
    assert len(torch.load(path, weights_only=True)["optimizer_states"][0]["state"]) == 6 + 2
    module = Module(frozen)
    build_double_trainer(build_training_callback(methods.AdvProp())).fit(module, ckpt_path=path, weights_only=True)
    assert_same_weights(module.net, reference.AdvProp(frozen).fit().net, 1e-9)


def test_awp_pass_leaves_auxiliary_statistics_unchanged():
    callback = build_training_callback(methods.AWP(methods.AdvProp(), gamma=0))
    build_double_trainer(callback).fit(Module())
    auxiliary = {key.removeprefix("twin/net.1."): value for key, value in callback.state_dict()["method"].items()}
    assert_same_weights(auxiliary, reference.AdvProp().fit().auxiliary, TOLERANCE)


def test_awp_is_inactive_during_warmup():
    fits = [Module() for _ in range(3)]
    for module, method in zip(fits, [methods.Madry(), methods.AWP(warmup=1), methods.AWP(warmup=0.8)], strict=True):
        build_double_trainer(build_training_callback(method)).fit(module)
    assert_same_weights(fits[0], fits[1], 0)
    assert not torch.equal(fits[0].net[0].weight, fits[2].net[0].weight)


@pytest.mark.parametrize("name", ["AWP", "AdvProp", "MMA"])
def test_gradient_accumulation_matches_reference(name):
    class HalfBatchModule(Module):
        def train_dataloader(self):
            loader = super().train_dataloader()
            return torch.utils.data.DataLoader(loader.dataset, reference.BATCH // 2, sampler=loader.sampler)

    class HalfBatchReference(reference.Madry):
        def backward(self, shards):
            for half in (slice(4), slice(4, None)):
                super().backward([[tensor[half] for tensor in shards[0]]])
            for weight in self.net.parameters():
                weight.grad /= 2

    method, build_reference = CASES[name]
    module = HalfBatchModule(frozen=True)
    build_double_trainer(build_training_callback(method), accumulate_grad_batches=2).fit(module)
    expected = HalfBatchReference(True, gamma=0.01) if name == "AWP" else build_reference(True)
    assert_same_weights(module.net, expected.fit().net, TOLERANCE)


@pytest.mark.parametrize("name", ["AWP(TRADES)", "AdvProp", "Free"])
def test_compiled_module_matches_reference(name):
    method, build_reference = CASES[name]
    torch.compiler.reset()
    module = Module()
    build_double_trainer(build_training_callback(method)).fit(torch.compile(module, backend="eager"))
    assert_same_weights(module.net, build_reference().fit().net, TOLERANCE)


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])
@pytest.mark.parametrize("name", ["MART", "AWP(MMA)", "InstanceAdaptive", "NFGSM", "Free", "AdvProp"])
def test_first_loss_in_bfloat16_is_close_to_reference(name, precision):
    class Float32Module(PlainModule):
        def train_dataloader(self):
            x, y = reference.build_dataset()[torch.randperm(24, generator=torch.Generator().manual_seed(0))]
            return build_loader(x.float(), y)

    method, build_reference = CASES[name]
    losses = LossRecorder()
    build_trainer(build_training_callback(method), losses, precision=precision).fit(
        Float32Module(reference.build_network().float(), reference.LR)
    )
    assert losses.values[0] == pytest.approx(build_reference().fit().losses[0], rel=0.1)
    assert torch.tensor(losses.values).isfinite().all()


@pytest.mark.parametrize(("method", "extra_eval_passes"), [(methods.TRADES(), 1), (methods.MART(), 0)], ids=repr)
def test_loss_term_needs_only_one_extra_training_pass(method, extra_eval_passes):
    module = Module()
    modes = []
    module.net[0].register_forward_hook(lambda layer, *_: modes.append(layer.training))
    reset = L.pytorch.callbacks.LambdaCallback(on_train_batch_start=lambda *_: modes.clear())
    build_double_trainer(build_training_callback(method), reset, max_steps=3).fit(module)
    assert modes == [False] * (reference.STEPS + extra_eval_passes) + [True, True]


def test_instance_adaptive_stores_warmup_radii():
    module = Module(frozen=True)
    module.lr = 0
    callback = build_training_callback(methods.InstanceAdaptive(warmup=1))
    build_double_trainer(callback, max_epochs=1).fit(module)
    x, y = reference.build_dataset().tensors
    assert callback.state_dict()["method"]["radius_shares"].tolist() == (module(x).argmax(1) == y).tolist()


def test_dajat_default_views_are_autoaugment_of_denormalized_images():
    views = []

    class RecordingDAJAT(methods.DAJAT):
        def extra_loss(self, step, point, logits):
            views.append(step.scratch["dajat"][0][0])
            return super().extra_loss(step, point, logits)

    x, y = generate_images(8, shape=(3, 6, 6))
    for mean, std in [(0.0, 1.0), (0.5, 0.25)]:
        callback = build_training_callback(RecordingDAJAT(views=1), Linf(0.1, mean=mean, std=std))
        module = PlainModule(nn.Sequential(nn.Flatten(), nn.Linear(108, 3)))
        build_trainer(callback).fit(module, build_loader((x - mean) / std, y))
    assert (views[0] - x).abs().max() > 0.3
    torch.testing.assert_close(views[1] * 0.25 + 0.5, views[0], rtol=0, atol=0.02)
