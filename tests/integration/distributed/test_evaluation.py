"""Evaluation is independent of the world size, with random starts and data sizes that need padding."""

import os
from functools import cache
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from lightning_adv import PGD, AdversarialClassifier, Linf, Report
from lightning_adv.backends import hardware, rules, selection
from lightning_adv.backends.validation import BackendRejectedError
from lightning_adv.callbacks import RobustEvaluation
from lightning_adv.evaluation import checkpoint, chunking
from lightning_adv.runner.attack_runner import AttackRunner
from tests.integration.distributed.features import METHODS
from tests.integration.distributed.helpers import (
    STRATEGIES,
    DisableShuffle,
    Module,
    ShardingMixin,
    build_distributed_trainer,
    build_labeled_loader,
    build_network,
    get_full_state_dict,
    get_memory_options,
    get_world_size,
    select_cases,
)
from tests.methods.cases import build_training_callback

THREAT = Linf(0.02)
# Mostly noise, so that the metrics reveal any difference in the random starts.
NOISY_ATTACK = PGD(steps=1, relative_step_size=0.1, restarts=2)
ALL_CASES = [(strategy, pool_name) for strategy in STRATEGIES for pool_name in ("two_ranks", "three_ranks")]


def build_evaluation_loader(count, batch=4):
    return DataLoader(build_labeled_loader(count).dataset, batch)


def run_validation(strategy, seed=0):
    trainer = build_distributed_trainer(
        strategy, RobustEvaluation([THREAT, Linf(0.2)], NOISY_ATTACK, seed=seed, **get_memory_options(strategy))
    )
    return trainer.validate(Module(), [build_evaluation_loader(19), build_evaluation_loader(1)], verbose=False)[0]


def assert_same_metrics(actual, expected):
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        assert actual[name] == pytest.approx(value, rel=1e-6 if "loss" in name else 0, abs=0, nan_ok=True), name


@pytest.mark.parametrize(
    ("strategy", "pool_name"), select_cases(ALL_CASES, [("ddp", "three_ranks"), ("fsdp", "two_ranks")])
)
def test_validation_metrics_match_single_process(request, strategy, pool_name):
    expected = run_validation("none")
    loss = "val/robust_loss/dataloader_idx_0"
    assert expected[loss] != pytest.approx(run_validation("none", seed=1)[loss], rel=1e-3)
    x, y = build_labeled_loader(19).dataset.tensors
    assert expected["val/clean_acc/dataloader_idx_0"] == pytest.approx(
        (build_network()(x).argmax(1) == y).double().mean()
    )
    for actual in request.getfixturevalue(pool_name)(run_validation, strategy):
        assert_same_metrics(actual, expected)


def run_full_evaluation(strategy, loader=None, **options):
    callback = RobustEvaluation(THREAT, report_path="report.json", **options, **get_memory_options(strategy))
    trainer = build_distributed_trainer(strategy, callback)
    (metrics,) = trainer.test(Module(), build_evaluation_loader(17) if loader is None else loader, verbose=False)
    report = callback.report
    return metrics, report.labels.tolist(), report.broken_by, report.radii and report.broken_at.tolist()


@cache
def evaluate_in_single_process(**options):
    return run_full_evaluation("none", **options)


def assert_same_results(rank_results, expected):
    for metrics, *outcomes in rank_results:
        assert_same_metrics(metrics, expected[0])
        assert outcomes == list(expected[1:])


@pytest.mark.parametrize(
    ("strategy", "pool_name"), select_cases(ALL_CASES, [("ddp", "three_ranks"), ("fsdp2", "two_ranks")])
)
def test_full_evaluation_matches_single_process_per_example(request, strategy, pool_name):
    metrics, *_ = expected = evaluate_in_single_process()
    assert 0.1 < metrics["test/robust_acc"] < metrics["test/clean_acc"] - 0.1
    Path("report.json").unlink(missing_ok=True)
    assert_same_results(request.getfixturevalue(pool_name)(run_full_evaluation, strategy), expected)
    assert Report.load("report.json").broken_by == expected[2]


@pytest.mark.parametrize("strategy", select_cases(STRATEGIES, ["fsdp"]))
def test_accuracy_curve_matches_single_process(three_ranks, strategy):
    options = {"curve": (0.005, 0.05), "attack": PGD(steps=3)}
    assert len(set(evaluate_in_single_process(**options)[3])) > 2
    assert_same_results(three_ranks(run_full_evaluation, strategy, **options), evaluate_in_single_process(**options))


def evaluate_in_small_chunks(strategy):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(chunking, "MAX_CHUNK_EXAMPLES", 8)  # The last chunk has one example, so two ranks get none.
        return run_full_evaluation(strategy, attack=NOISY_ATTACK, curve=(0.1,))


@pytest.mark.parametrize("strategy", select_cases(STRATEGIES, ["fsdp2"]))
def test_chunked_evaluation_matches_single_process(three_ranks, strategy):
    assert_same_results(three_ranks(evaluate_in_small_chunks, strategy), evaluate_in_small_chunks("none"))


def validate_with_strict_backend_check(strategy):
    """Return the metrics and the selected backends, if float32 fusion is accepted on the first four examples only."""
    selected = set()
    loader = DataLoader(build_labeled_loader(19, torch.float32).dataset, 4)

    def validate_backend(backend, objective, attack, start):
        if not torch.equal(objective.bound.x, loader.dataset[:4][0]):
            raise BackendRejectedError("validated on other examples")
        return True

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rules, "MIN_MULTIPLY_ADDS_PER_LAYER", 0)
        patch.setattr(hardware, "has_native_bfloat16", lambda device: False)
        patch.setattr(selection, "validate_backend", validate_backend)
        patch.setattr(AttackRunner, "_log_backend", lambda self, config, reasons: selected.add(str(config)))
        trainer = build_distributed_trainer(strategy, RobustEvaluation(THREAT, NOISY_ATTACK), precision="32-true")
        return trainer.validate(Module(build_network(torch.float32)), loader, verbose=False)[0], selected


@pytest.mark.parametrize("strategy", select_cases(["ddp", "fsdp", "fsdp2"], ["ddp"]))
def test_every_rank_validates_backend_on_the_same_examples(three_ranks, strategy):
    expected, expected_backends = validate_with_strict_backend_check("none")
    for actual, backends in three_ranks(validate_with_strict_backend_check, strategy):
        assert backends == expected_backends == {"fusion-float32"}
        assert_same_metrics(actual, expected)


class Stream(IterableDataset):
    def __init__(self, count):
        self.examples = list(build_labeled_loader(count).dataset)

    def __iter__(self):
        return iter(self.examples[int(os.environ.get("LOCAL_RANK", 0)) :: get_world_size()])


@pytest.mark.parametrize("count", [7, 2])
def test_ddp_supports_unequal_or_zero_batch_counts(three_ranks, count):
    loader = DataLoader(Stream(count), 2)
    assert_same_results(three_ranks(run_full_evaluation, "ddp", loader), run_full_evaluation("none", loader))


def interrupt_and_resume(strategy):
    """Return the result of a resumed run, and the number of rounds that it skipped."""
    saves = []
    save = checkpoint.EvaluationCheckpoint.save_progress

    def save_and_count(*args, **kwargs):
        save(*args, **kwargs)
        saves.append(1)
        if len(saves) == 3:
            raise InterruptedError

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(checkpoint, "SAVE_INTERVAL_SECONDS", 0)
        patch.setattr(checkpoint.EvaluationCheckpoint, "save_progress", save_and_count)
        with pytest.raises(InterruptedError):
            run_full_evaluation(strategy, resume="progress")
        result = run_full_evaluation(strategy, resume="progress")
        resumed = len(saves) - 3
        run_full_evaluation(strategy, resume="other")
    return result, len(saves) - 3 - 2 * resumed


@pytest.mark.parametrize("strategy", select_cases(["ddp", "fsdp2"], ["ddp"]))
def test_interrupted_evaluation_resumes_on_all_ranks(two_ranks, strategy):
    results, skipped_counts = zip(*two_ranks(interrupt_and_resume, strategy), strict=True)
    assert_same_results(results, evaluate_in_single_process())
    assert skipped_counts == (3, 3)


class Classifier(ShardingMixin, AdversarialClassifier):
    @property
    def net(self):
        return self.model


def fit_and_test(strategy):
    """BatchNorm statistics differ between ranks, and a checkpoint stores rank 0's."""
    torch.manual_seed(0)
    module = Classifier(build_batch_norm_network(), THREAT, PGD(steps=1), eval_attack=NOISY_ATTACK)
    trainer = build_distributed_trainer(strategy, num_sanity_val_steps=0)
    trainer.fit(module, build_labeled_loader(16), build_evaluation_loader(11))
    validation = {name: value.item() for name, value in trainer.callback_metrics.items()}
    state = get_full_state_dict(trainer)
    return validation, trainer.test(module, build_evaluation_loader(11), verbose=False)[0], state


def build_batch_norm_network():
    return nn.Sequential(nn.BatchNorm2d(2, momentum=0.9), build_network(), nn.BatchNorm1d(3, momentum=0.9)).double()


@pytest.mark.parametrize("strategy", select_cases(["ddp", "fsdp", "fsdp2"], ["fsdp"]))
def test_metrics_after_fit_match_saved_model(two_ranks, strategy):
    (validation, test, state), (other_validation, other_test, _) = two_ranks(fit_and_test, strategy)
    saved = AdversarialClassifier(build_batch_norm_network(), THREAT, eval_attack=NOISY_ATTACK)
    saved.load_state_dict(state)
    for actual, loop in (
        (validation, "validate"),
        (other_validation, "validate"),
        (test, "test"),
        (other_test, "test"),
    ):
        (expected,) = getattr(build_distributed_trainer("none"), loop)(
            saved, build_evaluation_loader(11), verbose=False
        )
        assert_same_metrics({name: actual[name] for name in expected}, expected)


def fit_twice_and_test(strategy):
    module = Module()
    for _ in range(2):
        build_distributed_trainer(strategy, build_training_callback(METHODS["Madry"]), DisableShuffle()).fit(
            module, build_labeled_loader(8)
        )
    return build_distributed_trainer(strategy, RobustEvaluation(THREAT, NOISY_ATTACK)).test(
        module, build_evaluation_loader(5), verbose=False
    )[0]


@pytest.mark.parametrize("strategy", select_cases(["fsdp", "fsdp2"], ["fsdp"]))
def test_sharded_module_is_reusable_across_trainers(two_ranks, strategy):
    assert_same_metrics(two_ranks(fit_twice_and_test, strategy)[0], two_ranks(fit_twice_and_test, "ddp")[0])
