import csv
import math

import lightning as L
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.nn import functional as F

from lightning_adv import FGSM, L1, L2, PGD, Linf, UnionThreat
from lightning_adv.attacks import FMN
from lightning_adv.callbacks import AdversarialTraining, Margins, RobustEvaluation
from lightning_adv.linear import gdat, margins, robust_svm
from tests.helpers import PlainModule, assert_same_weights, build_loader, build_trainer, generate_images
from tests.linear.problems import generate_separable_data

SHORT_ATTACK = FMN(steps=3, bisections=0)


class Linear(L.LightningModule):
    def __init__(self, loss="logistic"):
        super().__init__()
        self.weights = nn.Parameter(torch.zeros(4, dtype=torch.float64))
        self.loss = loss
        self.weight_history = []

    def forward(self, x):
        return x @ self.weights

    def training_step(self, batch, batch_idx):
        x, y = batch
        if self.loss == "logistic":
            return F.binary_cross_entropy_with_logits(self(x), y)
        return (-(2 * y - 1) * self(x)).exp().mean()

    def on_train_batch_end(self, *_):
        self.weight_history.append(self.weights.detach().clone())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.3)


def generate_binary_data():
    x, y = map(torch.tensor, generate_separable_data())
    return x, (y > 0).double()


def run_validation(module, data, *callbacks, **options):
    return build_trainer(*callbacks, **options).validate(module, data, verbose=False)[0]


@pytest.mark.parametrize("norm", [L1, L2, Linf])
@pytest.mark.parametrize(("loss", "attack"), [("logistic", FGSM()), ("exponential", PGD(steps=3, random_start=False))])
def test_adversarial_training_matches_gdat_at_every_step(norm, loss, attack):
    x, y = generate_binary_data()
    threat = norm(0.4, bounds=None)
    module = Linear(loss)
    build_trainer(AdversarialTraining(threat, attack), max_epochs=25).fit(module, build_loader(x, y, batch_size=30))
    expected = gdat(x, y, threat, steps=25, step_size=0.3, loss=loss, record=range(25)).history.weights
    torch.testing.assert_close(torch.stack(module.weight_history), expected[1:], rtol=0, atol=1e-12)


def test_training_metrics_match_gdat_history_at_own_interval():
    x, y = generate_binary_data()
    threat = Linf(0.4, bounds=None)
    logger = CSVLogger(".")
    limit = robust_svm(x, y, threat).weights
    callbacks = Margins(threat, limit.numpy(), every_n_steps=3), AdversarialTraining(threat, FGSM())
    build_trainer(*callbacks, max_epochs=10, logger=logger).fit(Linear(), build_loader(x, y, batch_size=30))
    with open(f"{logger.log_dir}/metrics.csv") as file:
        rows = list(csv.DictReader(file))
    history = gdat(x, y, threat, steps=9, step_size=0.3, loss="logistic", record=[3, 6]).history
    assert [row["step"] for row in rows] == ["2", "5", "8"]
    expected = {
        "margin_min": history.margin,
        "weight_norm": history.weights.norm(dim=1),
        "alignment": history.alignment(limit),
    }
    for name, values in expected.items():
        assert [float(row[f"train/{name}"]) for row in rows] == pytest.approx(values[1:].tolist())


@pytest.mark.parametrize("threat", [Linf(0.1), L2(0.1), L1(0.1, bounds=None)])
def test_stacked_linear_layers_get_exact_margins_over_whole_loader(threat):
    net = nn.Sequential(nn.Flatten(), nn.Linear(72, 5), nn.Dropout(), nn.Linear(5, 3))
    x, y = generate_images(count=25)
    weights = net[3].weight @ net[1].weight
    y[3:] = net.eval()(x).argmax(1)[3:]
    expected = margins(x, y, threat, weights, net[3](net[1].bias))
    logged = run_validation(
        PlainModule(net.train()), build_loader(x, y), Margins(threat, -weights, attack=SHORT_ATTACK)
    )
    assert expected.min() < 0 < expected.median()
    norm = nn.utils.parameters_to_vector(net.parameters()).norm()
    metrics = {
        "margin_min": expected.min(),
        "margin_median": expected.median(),
        "weight_norm": norm,
        "alignment": -torch.ones(()),
    }
    assert logged == pytest.approx({f"val/{name}": value.item() for name, value in metrics.items()}, rel=1e-4)


class L1BallClassifier(nn.Module):
    """Class 1 is the region |x|_1 > 1, and the network is linear on all of the data."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor([2.0, 0.0]))

    def forward(self, x):
        return F.pad(self.scale[0] * (x.abs().sum(1, keepdim=True) - 1), (1, 0))


@pytest.mark.parametrize(
    ("point", "label", "margin"), [([0.3, 0.2], 0, 0.25), ([2.0, 0.1], 1, 1.0), ([2.0, 0.1], 0, -1.0)]
)
def test_network_margin_is_estimated_from_either_side_of_boundary(point, label, margin):
    data = build_loader(torch.tensor([point]), torch.tensor([label]))
    logged = run_validation(PlainModule(L1BallClassifier()), data, Margins(Linf(0.1, bounds=None), [1, 1]))
    assert logged["val/margin_min"] == pytest.approx(margin, rel=0.02)
    assert logged["val/alignment"] == pytest.approx(math.sqrt(0.5))


def test_multilabel_margin_is_nearest_boundary_and_two_logits_have_one_direction():
    net = nn.Linear(2, 2, bias=False)
    net.weight.data = torch.tensor([[3.0, 0.0], [0.0, 4.0]])
    data = build_loader(torch.tensor([[0.5, -0.25]]), torch.tensor([[1.0, 0.0]]))
    multilabel = run_validation(PlainModule(net), data, Margins(L2(0, bounds=None), task="multilabel"))
    assert multilabel["val/margin_min"] == pytest.approx(0.25)
    multiclass = run_validation(PlainModule(net), data, Margins(L2(0, bounds=None), [-3, 4]))
    assert (multiclass["val/margin_min"], multiclass["val/alignment"]) == pytest.approx((0.5, 1))


def test_callback_does_not_affect_training_or_rng():
    def fit(*callbacks):
        module = PlainModule()
        trainer = build_trainer(RobustEvaluation(Linf(0.1), PGD(steps=1)), *callbacks, accumulate_grad_batches=2)
        trainer.fit(module, build_loader(), {"a": build_loader(), "b": build_loader()})
        return module, trainer.callback_metrics, torch.get_rng_state()

    baseline, _, state = fit()
    monitored, logged, after = fit(
        *(Margins(norm(1), attack=SHORT_ATTACK, every_n_steps=1, name=norm.__name__) for norm in (L1, L2))
    )
    assert_same_weights(baseline, monitored, atol=0)
    assert torch.equal(state, after)
    assert {"train/L1/margin_min", "val/L2/margin_median/b"} <= set(logged)
    assert not any("forward" in vars(module) for module in monitored.modules())


def test_diverged_model_logs_nan():
    net = nn.Linear(2, 2)
    net.weight.data[0] = math.nan
    logged = run_validation(
        PlainModule(net), build_loader(torch.rand(3, 2), torch.ones(3).long()), Margins(L2(1), [1, 0])
    )
    assert all(map(math.isnan, logged.values()))


def test_duplicate_name_is_rejected():
    with pytest.raises(ValueError, match="its own name="):
        run_validation(PlainModule(), build_loader(), Margins(L2(1)), Margins(L1(1)))


def test_reference_of_wrong_size_is_rejected():
    with pytest.raises(ValueError, match="reference must hold 4 weights"):
        build_trainer(Margins(L2(1, None), [1, 2], every_n_steps=1)).fit(
            Linear(), build_loader(*generate_binary_data())
        )


def test_threat_without_norm_is_rejected():
    with pytest.raises(ValueError, match="not UnionThreat"):
        Margins(UnionThreat([L2(1), L1(1)]))


def test_logging_step_counts_batches_with_two_optimizers():
    class TwoOptimizers(PlainModule):
        def training_step(self, batch, batch_idx):
            self.manual_backward(F.cross_entropy(self(batch[0]), batch[1]))
            for optimizer in self.optimizers():
                optimizer.step()
                optimizer.zero_grad()
            self.log("batch_index", float(batch_idx))

        def configure_optimizers(self):
            return [torch.optim.SGD(self.parameters(), 0.01) for _ in range(2)]

    module = TwoOptimizers()
    module.automatic_optimization = False
    logger = CSVLogger(".")
    callback = Margins(L2(1), attack=SHORT_ATTACK, every_n_steps=2)
    build_trainer(callback, logger=logger, log_every_n_steps=1).fit(module, build_loader())
    with open(f"{logger.log_dir}/metrics.csv") as file:
        rows = list(csv.DictReader(file))
    for key in ("batch_index", "train/margin_min"):
        assert [row["step"] for row in rows if row[key]] == ["0", "1", "2"]
