from collections import namedtuple
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from lightning_adv import L2, PGD
from lightning_adv.callbacks import AdversarialTraining, RobustEvaluation
from lightning_adv.methods import TRADES
from tests.callbacks.reference_modules import DETERMINISTIC_PGD, EPS, THREAT, ManualModule, ReferenceMadry, fit_module
from tests.helpers import (
    PlainModule,
    assert_same_weights,
    build_batch_loader,
    build_conv_net,
    build_loader,
    build_trainer,
    copy_state_dict,
    generate_images,
    run_reference_pgd,
)

X, Y = generate_images()
Pair = namedtuple("Pair", "picture answer")


@dataclass
class Example:
    name: str
    label: torch.Tensor
    image: torch.Tensor


@pytest.mark.parametrize(
    ("pack_batch", "unpack_batch", "options"),
    [
        (lambda x, y: [x, y, "extra"], lambda batch: batch[:2], {}),
        (lambda x, y: (y, x), lambda batch: batch[::-1], {"input_key": 1, "label_key": 0}),
        (lambda x, y: ((y, x), y), lambda batch: (batch[0][1], batch[1]), {"input_key": (0, 1)}),
        (Pair, lambda batch: (batch.picture, batch.answer), {}),
        (lambda x, y: {"target": y, "image": x, "id": y}, lambda batch: (batch["image"], batch["target"]), {}),
        (lambda x, y: {"a": x, "b": y}, lambda batch: (batch["a"], batch["b"]), {"input_key": "a", "label_key": "b"}),
        (lambda x, y: ({"pixel_values": x}, y), lambda batch: (batch[0]["pixel_values"], batch[1]), {}),
        (lambda x, y: Example("name", y, x), lambda batch: (batch.image, batch.label), {}),
    ],
)
def test_batch_container_keeps_its_type(pack_batch, unpack_batch, options):
    packed = [pack_batch(x, y) for x, y in build_loader()]

    class Module(PlainModule):
        def training_step(self, batch, batch_idx):
            assert type(batch) is type(packed[0])
            return super().training_step(unpack_batch(batch), batch_idx)

    callback = AdversarialTraining(THREAT, DETERMINISTIC_PGD, **options)
    assert_same_weights(fit_module(Module(), callback, data=build_batch_loader(*packed)), fit_module(ReferenceMadry()))


@pytest.mark.parametrize(
    ("output_count", "labels", "compute_loss"),
    [
        (1, (Y > 0).long(), lambda logits, y: F.binary_cross_entropy_with_logits(logits[:, 0], y.float())),
        (3, torch.stack([Y > 0, Y > 1, Y != 1], 1).float(), F.binary_cross_entropy_with_logits),
        (3, F.one_hot(Y, 3).float(), F.binary_cross_entropy_with_logits),
        (3, F.one_hot(Y, 3) * 0.7 + 0.1, F.cross_entropy),
        (3, X[:, 0, 0, :3], F.mse_loss),
        (3, X[:, 0, 0, :3], F.l1_loss),
    ],
    ids=["binary", "multilabel", "one-hot multilabel", "soft labels", "squared error", "absolute error"],
)
def test_attack_maximizes_loss_of_step(output_count, labels, compute_loss):
    class Module(PlainModule):
        def training_step(self, batch, batch_idx):
            return compute_loss(self(batch[0]), batch[1])

    class Reference(PlainModule):
        def training_step(self, batch, batch_idx):
            self.eval()
            x_adv = run_reference_pgd(lambda x: compute_loss(self(x), batch[1]), batch[0], EPS, 3)
            return compute_loss(self.train()(x_adv), batch[1])

    data = build_loader(X, labels)
    module = fit_module(Module(build_conv_net(output_count)), AdversarialTraining(THREAT, DETERMINISTIC_PGD), data=data)
    assert_same_weights(module, fit_module(Reference(build_conv_net(output_count)), data=data))


class TokenClassifier(PlainModule):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(nn.ModuleDict({"embedding": nn.Embedding(9, 4), "head": nn.Linear(4, 3)}))

    def forward(self, input_ids, attention_mask):
        return self.classify_vectors(self.net.embedding(input_ids), attention_mask)

    def classify_vectors(self, vectors, mask):
        return self.net.head((vectors.tanh() * mask[..., None]).mean(1))

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self(batch["input_ids"], batch["attention_mask"]), batch["labels"])


@pytest.mark.parametrize("replay", [None, True])
def test_perturbed_embeddings_keep_their_gradient(replay):
    class Reference(TokenClassifier):
        def training_step(self, batch, batch_idx):
            vectors = self.net.embedding(batch["input_ids"])
            (gradient,) = torch.autograd.grad(self.compute_loss(vectors, batch), vectors)
            return self.compute_loss(vectors + 0.5 * gradient / gradient.norm(dim=(1, 2), keepdim=True), batch)

        def compute_loss(self, vectors, batch):
            return F.cross_entropy(self.classify_vectors(vectors, batch["attention_mask"]), batch["labels"])

    ids = torch.randint(9, (8, 5))
    data = build_batch_loader(*[{"input_ids": ids, "attention_mask": (ids > 1).long(), "labels": ids[:, 0] % 3}] * 3)
    attack = PGD(steps=1, step_size=0.5, random_start=False)
    callback = AdversarialTraining(L2(0.5, bounds=None), attack, embedding="net.embedding", replay=replay)
    assert_same_weights(fit_module(TokenClassifier(), callback, data=data), fit_module(Reference(), data=data))


class PositionalNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(6, 6)
        self.net = build_conv_net()

    def forward(self, x):
        return self.net(self.table(torch.arange(6)) + x)


def build_spectral_network():
    return nn.Sequential(nn.Flatten(), nn.utils.parametrizations.spectral_norm(nn.Linear(72, 3)))


@pytest.mark.parametrize("replay", [None, True])
@pytest.mark.parametrize("build_network", [PositionalNetwork, build_spectral_network])
def test_unusual_layers_match_reference_module(build_network, replay):
    torch.manual_seed(0)
    module = fit_module(PlainModule(build_network()), AdversarialTraining(THREAT, DETERMINISTIC_PGD, replay=replay))
    torch.manual_seed(0)
    assert_same_weights(module, fit_module(ReferenceMadry(build_network())))


def test_zero_initialized_head_is_not_gradient_masking():
    module = PlainModule()
    nn.init.zeros_(module.net[-1].weight)
    assert fit_module(module, AdversarialTraining(THREAT)).net[-1].weight.abs().sum() > 0


class ThresholdModule(PlainModule):
    def forward(self, x):
        return self.net((x - 0.5).sign())


class RoundingModule(PlainModule):
    def forward(self, x):
        return self.net[-1](self.net[:-1](x).round())


class IteratorModule(PlainModule):
    def training_step(self, dataloader_iter):
        pass


class FailingModule(PlainModule):
    def training_step(self, batch, batch_idx):
        raise KeyError("raised by the step")


class TwoLossModule(PlainModule):
    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self(batch[0]), batch[1]) + F.cross_entropy(self(batch[0].flip(-1)), batch[1])


@pytest.mark.filterwarnings("ignore:.*(eval mode|dataloader_iter)")
@pytest.mark.parametrize(
    ("module_class", "batch", "options", "message"),
    [
        (PlainModule, (X * 4 - 2, Y), {}, r"outside the threat's bounds.*mean= and std=.*bounds=None"),
        (PlainModule, (X - 0.5, Y), {}, "outside the threat's bounds"),
        (PlainModule, (255 * (X > 0.9).float(), Y), {}, "outside the threat's bounds"),
        (PlainModule, (X * torch.nan, Y), {}, "NaN"),
        (PlainModule, X, {}, "input_key="),
        (PlainModule, {"a": X, "b": Y}, {}, r"'a': Tensor.*input_key="),
        (PlainModule, (X, ["cat"] * 24), {}, "label_key="),
        (PlainModule, (X, Y + 1), {}, "Label 3"),
        (PlainModule, (X, Y[:5]), {}, "one row per example"),
        (PlainModule, (X, Y), {"embedding": "net.9"}, "no layer 'net.9'"),
        (PlainModule, (X, Y), {"forward": "missing"}, "forward='missing'"),
        (ThresholdModule, (X, Y), {}, "gradient.* is zero"),
        (ThresholdModule, (X, Y), {"replay": True}, "gradient.* is zero"),
        (RoundingModule, (X, Y), {}, "gradient.* is zero"),
        (ManualModule, (X, Y), {"method": TRADES()}, "manual optimization"),
        (IteratorModule, (X, Y), {}, "dataloader_iter"),
        (FailingModule, (X, Y), {"method": TRADES()}, "raised by the step"),
        (TwoLossModule, (X, Y), {"method": {"name": "MART"}}, "one prediction per example"),
        (TwoLossModule, (X, Y), {"attack": {"name": "WorstOf"}}, "one value per example"),
    ],
)
def test_invalid_input_raises_and_restores_module_and_trainer(module_class, batch, options, message):
    module = module_class()
    module.net[1].eval()
    trainer = build_trainer(AdversarialTraining(THREAT, **options), RobustEvaluation(THREAT))

    def get_state():
        patched_names = {"forward", "training_step", "log", "_compiled_call_impl"}
        patches = [vars(owner).keys() & patched_names for owner in (trainer.strategy, *module.modules())]
        return patches, [submodule.training for submodule in module.modules()], trainer.test_loop.inference_mode

    weights = copy_state_dict(module)
    state = get_state()
    with pytest.raises((ValueError, TypeError, RuntimeError, KeyError), match=f"(?s){message}"):
        trainer.fit(module, build_batch_loader(batch))
    torch.testing.assert_close(copy_state_dict(module), weights, rtol=0, atol=0)
    assert get_state() == state


def test_masked_gradient_behind_zero_head_raises_once_head_has_moved():
    module = ThresholdModule()
    nn.init.zeros_(module.net[-1].weight)
    with pytest.raises(RuntimeError, match=r"gradient.* is zero"):
        fit_module(module, AdversarialTraining(THREAT), data=build_loader(batch_size=1))
