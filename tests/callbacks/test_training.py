import copy
import gc
import pickle

import lightning as L
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, StochasticWeightAveraging
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.nn import functional as F

from lightning_adv import L2, PGD, Linf, Spatial, UnionThreat
from lightning_adv.callbacks import AdversarialTraining, RobustEvaluation
from lightning_adv.methods import AWP, TRADES, Madry
from tests.callbacks.reference_modules import (
    DETERMINISTIC_PGD,
    EPS,
    THREAT,
    InputRecorder,
    ManualModule,
    ReferenceMadry,
    ReferenceTrades,
    fit_module,
)
from tests.helpers import (
    PlainModule,
    assert_same_weights,
    build_batch_loader,
    build_conv_net,
    build_loader,
    build_trainer,
    generate_images,
)

X, Y = generate_images()
TRAINER_OPTIONS = [{}, {"accumulate_grad_batches": 2, "gradient_clip_val": 0.05}]


@pytest.mark.parametrize("options", [*TRAINER_OPTIONS, {"precision": "64-true"}, {"precision": "bf16-mixed"}], ids=str)
def test_madry_matches_reference_module(options):
    callback = AdversarialTraining(THREAT, DETERMINISTIC_PGD, precision="full")
    module = fit_module(PlainModule(), callback, max_epochs=2, **options)
    tolerance = 1e-3 if options.get("precision") == "bf16-mixed" else 1e-6
    assert_same_weights(module, fit_module(ReferenceMadry(), max_epochs=2, **options), tolerance)
    with pytest.raises(AssertionError):
        assert_same_weights(module, fit_module(PlainModule(), max_epochs=2, **options), 2e-3)


@pytest.mark.parametrize("options", TRAINER_OPTIONS, ids=str)
def test_trades_matches_reference_module(options):
    # In float64, since the first gradient of the divergence is so small that rounding decides some of its signs.
    options = options | {"max_epochs": 2, "precision": "64-true"}
    module = fit_module(PlainModule(), AdversarialTraining(THREAT, DETERMINISTIC_PGD, TRADES(beta=6)), **options)
    assert_same_weights(module, fit_module(ReferenceTrades(), **options), 1e-10)


@pytest.mark.parametrize("method_name", ["net", "forward"])
def test_trades_reuses_clean_pass_of_step(method_name):
    class Module(PlainModule):
        def training_step(self, batch):
            return {"loss": F.cross_entropy(getattr(self, method_name)(batch[0]), batch[1]), "extra": 1}

    module = fit_module(Module(), AdversarialTraining(THREAT, DETERMINISTIC_PGD, TRADES()), precision="64-true")
    assert_same_weights(module, fit_module(ReferenceTrades(), precision="64-true"), 1e-10)


@pytest.mark.filterwarnings("ignore:`training_step` returned `None`")
def test_skipped_step_leaves_weights_unchanged():
    class Module(PlainModule):
        def training_step(self, batch, batch_idx):
            return None

    assert_same_weights(fit_module(Module(), AdversarialTraining(THREAT, method=AWP(TRADES()))), PlainModule(), 0)


def test_manual_optimization_matches_reference_module():
    module = fit_module(ManualModule(), AdversarialTraining(THREAT, DETERMINISTIC_PGD))
    assert_same_weights(module, fit_module(ReferenceMadry()))


def test_lbfgs_receives_one_perturbation_per_batch():
    class Module(InputRecorder):
        def configure_optimizers(self):
            return torch.optim.LBFGS(self.parameters(), max_iter=3)

    first, *others = fit_module(Module(), AdversarialTraining(THREAT), limit_train_batches=1).inputs
    assert others
    assert all(torch.equal(first, other) for other in others)


@pytest.mark.parametrize("method", [Madry(), TRADES()], ids=str)
def test_resumed_fit_matches_uninterrupted_fit(method):
    def create_callback():
        return AdversarialTraining(THREAT, method=method, warmup_epochs=2)

    expected = fit_module(PlainModule(), create_callback(), max_epochs=2)
    checkpoint = ModelCheckpoint()
    fit_module(PlainModule(), create_callback(), checkpoint, enable_checkpointing=True)
    resumed = PlainModule()
    trainer = build_trainer(create_callback(), max_epochs=2)
    with pytest.warns(UserWarning, match="ModelCheckpoint"):
        trainer.fit(resumed, build_loader(), ckpt_path=checkpoint.best_model_path, weights_only=True)
    assert_same_weights(expected, resumed, 0)


def test_state_key_is_that_of_stored_checkpoints():
    assert AdversarialTraining(THREAT).state_key == "AdversarialTraining"


def test_warmup_epochs_scales_eps_linearly():
    inputs = fit_module(InputRecorder(), AdversarialTraining(THREAT, warmup_epochs=2), max_epochs=3).inputs
    distances = [(x_adv - x).abs().max().item() for x_adv, x in zip(inputs, X.split(8) * 3, strict=True)]
    assert distances == pytest.approx([EPS * min(step / 6, 1) for step in range(1, 10)], abs=1e-6)


def test_data_of_unknown_length_requires_warmup_steps():
    class EndlessDataset(torch.utils.data.IterableDataset):
        def __iter__(self):
            while True:
                yield X, Y

    data = torch.utils.data.DataLoader(EndlessDataset(), batch_size=None)
    with pytest.raises(ValueError, match="warmup_steps"):
        fit_module(PlainModule(), AdversarialTraining(THREAT, warmup_epochs=1), data=data, max_steps=3)
    inputs = fit_module(InputRecorder(), AdversarialTraining(THREAT, warmup_steps=2), data=data, max_steps=3).inputs
    assert [(x_adv - X).abs().max() for x_adv in inputs] == pytest.approx([0.05, 0.1, 0.1], abs=1e-6)


@pytest.mark.parametrize(("fraction", "clean_count"), [(0, 0), ("1/4", 2), (1, 8)])
def test_clean_fraction_leaves_examples_unperturbed(fraction, clean_count):
    inputs = fit_module(InputRecorder(), AdversarialTraining(THREAT, method=Madry(clean_fraction=fraction))).inputs
    is_clean = (torch.cat(inputs) == X).flatten(1).all(1)
    assert is_clean.view(3, 8).sum(1).tolist() == [clean_count] * 3


def test_union_alternates_members_with_their_default_attacks():
    threat = UnionThreat([Linf(0.01), L2(0.5), Spatial(20, 1)])
    inputs = fit_module(InputRecorder(), AdversarialTraining(threat)).inputs
    linf_delta, l2_delta, spatial_delta = (torch.stack(inputs) - X.view(3, 8, 2, 6, 6)).flatten(2)
    assert linf_delta.abs().max() == pytest.approx(0.01, abs=1e-6)
    assert l2_delta.norm(dim=1).max() == pytest.approx(0.5, abs=1e-4)
    assert spatial_delta.norm(dim=1).max() > 1


def test_per_feature_eps_holds_when_batch_size_equals_feature_count():
    x, y = generate_images(4, shape=(4,))
    callback = AdversarialTraining(Linf([0, 0.1, 0.2, 0], None))
    (x_adv,) = fit_module(InputRecorder(nn.Linear(4, 3)), callback, data=build_loader(x, y)).inputs
    torch.testing.assert_close((x_adv - x).abs(), torch.tensor([0, 0.1, 0.2, 0]).expand(4, 4))


@pytest.mark.parametrize(("precision", "dtype"), [("bf16-true", torch.bfloat16), ("16-true", torch.float16)])
def test_true_half_precision_perturbs_before_rounding(precision, dtype):
    # Half the spacing of the dtype in [0.5, 1), so that no perturbation of the rounded input survives the cast.
    eps = 0.24 * torch.finfo(dtype).eps
    x = 0.6 + 0.3 * torch.rand(8, 64)
    y = torch.arange(8) % 2
    module = InputRecorder(nn.Linear(64, 2))
    direction = module.net.weight.detach().to(dtype).float()
    expected = (x + eps * (direction[1 - y] - direction[y]).sign()).to(dtype)
    (x_adv,) = fit_module(module, AdversarialTraining(Linf(eps)), data=build_loader(x, y), precision=precision).inputs
    assert (expected != x.to(dtype)).float().mean() > 0.3
    assert (x_adv == expected).float().mean() > 0.98


def test_awp_perturbs_no_weights_in_batch_norm_epoch_of_swa():
    class Module(PlainModule):
        def on_train_batch_start(self, batch, batch_idx):
            self.initial_weight = self.net[0].weight.detach().clone()

        def training_step(self, batch, batch_idx):
            self.is_perturbed.append(not torch.equal(self.net[0].weight, self.initial_weight))
            return super().training_step(batch, batch_idx)

    module = Module()
    module.is_perturbed = []
    callbacks = AdversarialTraining(THREAT, PGD(steps=1), AWP()), StochasticWeightAveraging(0.02, 1)
    assert fit_module(module, *callbacks, max_epochs=2).is_perturbed == [True] * 6 + [False] * 3


def test_settings_reach_every_logger(tmp_path):
    logger = CSVLogger(tmp_path)
    fit_module(PlainModule(), AdversarialTraining(THREAT, PGD(steps=1)), logger=logger, log_every_n_steps=1)
    assert "Linf" in (tmp_path / "lightning_logs" / "version_0" / "hparams.yaml").read_text()


def test_dataset_and_global_random_state_are_unchanged():
    x, y = generate_images()
    states = []
    for callbacks in ([], [AdversarialTraining(THREAT), RobustEvaluation(THREAT)]):
        module = PlainModule(build_conv_net(dropout=0.5))
        build_trainer(*callbacks, max_epochs=2).fit(module, build_batch_loader((x, y)), build_batch_loader((x, y)))
        states.append(torch.get_rng_state())
    assert torch.equal(*states)
    assert torch.equal(x, X)


def test_batch_norm_updates_once_per_batch_unless_frozen():
    frozen = PlainModule()
    frozen.net[1].eval()
    with pytest.warns(UserWarning, match="eval mode"):
        assert fit_module(frozen, AdversarialTraining(THREAT)).net[1].num_batches_tracked == 0
    assert fit_module(PlainModule(), AdversarialTraining(THREAT)).net[1].num_batches_tracked == 3


def test_module_and_callback_can_be_copied_during_fit():
    copies = []

    class Copier(L.Callback):
        def on_train_batch_end(self, trainer, module, *_):
            copies.extend([copy.deepcopy(module), pickle.loads(pickle.dumps(module))])
            pickle.dumps(trainer.callbacks[0])

    fit_module(PlainModule(), AdversarialTraining(THREAT, method=TRADES()), Copier(), limit_train_batches=1)
    assert [{"training_step", "forward", "log"} & vars(module).keys() for module in copies] == [set(), set()]


@pytest.mark.parametrize("is_list", [True, False])
def test_pytorch_lightning_namespace_is_supported(is_list):
    class Module(pytorch_lightning.LightningModule):
        forward = PlainModule.forward
        training_step = PlainModule.training_step
        validation_step = PlainModule.validation_step
        configure_optimizers = PlainModule.configure_optimizers

    module = Module()
    module.net = build_conv_net()
    module.lr = 0.1
    training = AdversarialTraining(THREAT, DETERMINISTIC_PGD)
    callbacks = [training, RobustEvaluation(THREAT)] if is_list else training
    trainer = pytorch_lightning.Trainer(callbacks=callbacks, max_epochs=1, logger=False, accelerator="cpu")
    trainer.fit(module, build_loader(), build_loader())
    assert_same_weights(module, fit_module(ReferenceMadry()))
    assert ("val/robust_acc" in trainer.callback_metrics) == is_list


@pytest.mark.parametrize("method", [Madry(), TRADES()], ids=str)
@pytest.mark.parametrize("compiles_step", [True, False], ids=["module", "network"])
def test_compiled_model_stays_compiled_and_matches_eager(method, compiles_step):
    options = {"precision": "64-true", "max_epochs": 2}
    expected = fit_module(PlainModule(), AdversarialTraining(THREAT, DETERMINISTIC_PGD, method), **options)
    module = PlainModule()
    compile_steps = []
    compiled_training_steps = set()

    def compile_graph(graph, example_inputs):
        compile_steps.append(module.global_step)

        def run_graph(*inputs):
            if module.training:
                compiled_training_steps.add(module.global_step)
            return graph(*inputs)

        return run_graph

    torch.compiler.reset()
    if compiles_step:
        compiled = torch.compile(module, backend=compile_graph)
    else:
        compiled = module
        module.net = torch.compile(module.net, backend=compile_graph)
    fit_module(compiled, AdversarialTraining(THREAT, DETERMINISTIC_PGD, method), **options)
    torch.testing.assert_close(list(module.state_dict().values()), list(expected.state_dict().values()))
    assert compiled_training_steps == set(range(6))
    assert max(compile_steps) < 3


def test_second_fit_after_exception_perturbs_once():
    class FailingModule(PlainModule):
        def training_step(self, batch, batch_idx):
            raise KeyError

    trainer = build_trainer(AdversarialTraining(THREAT))
    with pytest.raises(KeyError):
        trainer.fit(FailingModule(), build_loader())
    module = InputRecorder()
    trainer.fit(module, build_loader())
    assert (torch.cat(module.inputs) - X).abs().max() == pytest.approx(EPS)


def test_two_training_callbacks_raise():
    subclass = type("Subclass", (AdversarialTraining,), {})
    with pytest.raises(ValueError, match="perturbed twice"):
        fit_module(PlainModule(), AdversarialTraining(THREAT), subclass(THREAT))


@pytest.mark.parametrize("replay", [None, True])
def test_tensor_count_does_not_grow_between_epochs(replay):
    counts = []

    class TensorCounter(L.Callback):
        def on_train_epoch_end(self, trainer, module):
            gc.collect()
            counts.append(sum(type(value) is torch.Tensor for value in gc.get_objects()))

    training = AdversarialTraining(THREAT, DETERMINISTIC_PGD, TRADES(), replay=replay)
    trainer = build_trainer(training, RobustEvaluation(THREAT, DETERMINISTIC_PGD), TensorCounter(), max_epochs=3)
    trainer.fit(PlainModule(), build_loader(), build_loader())
    assert counts[2] <= counts[1]
