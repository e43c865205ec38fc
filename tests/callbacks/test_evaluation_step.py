import lightning as L
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from lightning_adv import PGD, Linf
from lightning_adv.callbacks import AdversarialTraining, RobustEvaluation
from tests.helpers import PlainModule, build_loader, build_trainer

EPS = 0.03
THREAT = Linf(EPS)
GENERATOR = torch.Generator().manual_seed(0)
X = 0.1 + 0.8 * torch.rand(40, 12, generator=GENERATOR)
WEIGHT = torch.randn(2, 12, generator=GENERATOR)
LOGITS = (X - 0.5) @ WEIGHT.T
Y = LOGITS.argmax(1)
ROBUST_ACCURACY = (LOGITS.diff().abs() > EPS * WEIGHT.diff(dim=0).abs().sum()).float().mean().item()


class CenteringModule(PlainModule):
    """Classifies `X` correctly only with the centering that its steps apply."""

    def __init__(self):
        super().__init__(nn.Linear(12, 2, bias=False), lr=0.0)
        self.net.weight.data = WEIGHT.clone()

    def compute_logits(self, x):
        return self.net((x - 0.5).view(x.size(0), -1))

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self.compute_logits(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        self.log("accuracy", (self.compute_logits(batch[0]).argmax(1) == batch[1]).float().mean())


class NoForward(CenteringModule):
    forward = L.LightningModule.forward


class EmptyValidation(CenteringModule):
    def validation_step(self, batch, batch_idx):
        pass


class RandomFlipOnly(EmptyValidation):
    def forward(self, x):
        return self.net(x - 0.5)

    def compute_logits(self, x):
        return self(x.flip(1) if torch.rand(()) < 0.9 else x)


class RandomFlipAndCentering(EmptyValidation):
    def compute_logits(self, x):
        return super().compute_logits(x.flip(1) if torch.rand(()) < 0.9 else x)


class InvertedLabels(CenteringModule):
    def validation_step(self, batch, batch_idx):
        return F.cross_entropy(-self.compute_logits(batch[0]), 1 - batch[1])


def validate(module, *callbacks, data=None, **options):
    trainer = build_trainer(*callbacks, **options)
    return trainer.validate(module, data or build_loader(X, Y, batch_size=16), verbose=False)[0]


@pytest.mark.parametrize("module_class", [CenteringModule, NoForward, InvertedLabels])
def test_evaluation_follows_validation_step(module_class):
    metrics = validate(module_class(), RobustEvaluation(THREAT))
    assert metrics["val/clean_acc"] == 1
    assert metrics["val/robust_acc"] == pytest.approx(ROBUST_ACCURACY)
    assert 0.2 < ROBUST_ACCURACY < 0.9


@pytest.mark.parametrize("module_class", [EmptyValidation, RandomFlipOnly])
def test_empty_validation_step_defers_to_training_step(module_class):
    metrics = validate(module_class(), AdversarialTraining(THREAT), RobustEvaluation(THREAT))
    assert metrics["val/robust_acc"] == pytest.approx(ROBUST_ACCURACY)


def test_evaluation_inherits_options_of_training():
    training = AdversarialTraining(THREAT, forward="compute_logits", input_key=1, label_key=0)
    metrics = validate(EmptyValidation(), training, RobustEvaluation(THREAT), data=build_loader(Y, X))
    assert metrics["val/robust_acc"] == pytest.approx(ROBUST_ACCURACY)


def test_evaluation_follows_uint8_conversion():
    class Module(CenteringModule):
        def compute_logits(self, x):
            return super().compute_logits(x.float() / 255)

    x = (255 * X).byte()
    margins = ((x / 255 - 0.5) @ WEIGHT.T).diff()[:, 0] * (2 * Y - 1)
    expected = (margins > 8 / 255 * WEIGHT.diff(dim=0).abs().sum()).float().mean().item()
    metrics = validate(Module(), RobustEvaluation(Linf(8, bounds=(0, 255))), data=build_loader(x, Y))
    assert metrics["val/robust_acc"] == pytest.approx(expected)


def test_preprocessing_inseparable_from_augmentation_raises():
    with pytest.raises(ValueError, match=r"training_step.*random.*forward="):
        validate(RandomFlipAndCentering(), AdversarialTraining(THREAT), RobustEvaluation(THREAT))


def test_forward_option_that_contradicts_step_raises():
    with pytest.raises(ValueError, match=r"validation_step.*as forward= does"):
        validate(CenteringModule(), RobustEvaluation(THREAT, forward="net"))


def test_function_that_changes_between_batches_raises():
    class Module(CenteringModule):
        def validation_step(self, batch, batch_idx):
            self.net(batch[0] - 0.5 - batch_idx)

    with pytest.raises(ValueError, match="different function"):
        validate(Module(), RobustEvaluation(THREAT), data=build_loader(X, Y, batch_size=10))


@pytest.mark.parametrize("sanity_step_count", [0, 1])
def test_task_of_training_loss_holds_in_validation(sanity_step_count):
    class Regressor(EmptyValidation):
        def training_step(self, batch, batch_idx):
            return F.mse_loss(self(batch[0]), batch[1])

    # As class probabilities, these targets would be valid soft labels.
    targets = torch.stack([X[:, 0], 1 - X[:, 0]], 1)
    loader = build_loader(X, targets, batch_size=40)
    callbacks = AdversarialTraining(THREAT, PGD(steps=1)), RobustEvaluation(THREAT)
    trainer = build_trainer(*callbacks, num_sanity_val_steps=sanity_step_count)
    trainer.fit(Regressor(), loader, loader)
    assert trainer.callback_metrics["val/clean_mse"] == pytest.approx(F.mse_loss(X @ WEIGHT.T, targets).item())


def test_true_half_precision_evaluates_unrounded_batch():
    # Rounded to bfloat16, the input is 0.5 and cannot move by eps. Unrounded, it reaches the next value.
    module = EmptyValidation()
    module.net = nn.Linear(1, 2)
    module.net.weight.data = torch.tensor([[0.0], [256.0]])
    module.net.bias.data = torch.tensor([0.5, -128.0])
    data = build_loader(torch.full((4, 1), 0.5015), torch.zeros(4, dtype=torch.long))
    metrics = validate(module, RobustEvaluation(Linf(0.001)), data=data, precision="bf16-true")
    assert metrics["val/clean_acc"] == 1
    assert metrics["val/robust_acc"] == 0


def test_step_with_fixed_batch_size_supports_embedding():
    class TokenModule(EmptyValidation):
        def validation_step(self, batch, batch_idx):
            self.net(self.embedding(batch[0]).view(len(batch[0]), -1))

    module = TokenModule()
    module.embedding = nn.Embedding.from_pretrained(X - 0.5)
    callback = RobustEvaluation(Linf(EPS, bounds=None), embedding="embedding")
    metrics = validate(module, callback, data=build_loader(torch.arange(40)[:, None], Y, batch_size=16))
    assert metrics["val/robust_acc"] == pytest.approx(ROBUST_ACCURACY)


@pytest.mark.parametrize("uses_labels", [True, False])
@pytest.mark.parametrize(
    ("transform", "accuracy"),
    [(lambda logits: logits @ (1 - torch.eye(2)), 0), (lambda logits: logits / 3, 1), (lambda logits: logits[:, 1], 1)],
    ids=["prototypes", "temperature", "one score"],
)
def test_evaluation_follows_transformation_of_outputs(transform, accuracy, uses_labels):
    class Module(RandomFlipOnly):
        def validation_step(self, batch, batch_idx):
            predictions = transform(self(batch[0])).argmax(-1)
            return predictions == batch[1] if uses_labels else predictions

    assert validate(Module(), RobustEvaluation(THREAT, PGD(steps=1)))["val/clean_acc"] == accuracy


def test_step_is_read_again_in_each_validation_run():
    accuracies = []

    class Module(RandomFlipOnly):
        def validation_step(self, batch, batch_idx):
            if self.current_epoch == 0:
                return self(batch[0])
            return self.net((batch[0] - 0.5) * (self.current_epoch - 1.5))

        def on_validation_end(self):
            accuracies.append(self.trainer.callback_metrics["val/clean_acc"].item())

    loader = build_loader(X, Y, batch_size=40)
    build_trainer(RobustEvaluation(THREAT, PGD(steps=1)), max_epochs=3, num_sanity_val_steps=0).fit(
        Module(), loader, loader
    )
    assert accuracies == [1, 0, 1]
