"""The driver of an evaluation: from a stream of batches, through the rounds of a recipe, to per-example results."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from lightning_adv.adapters.bound_batch import BoundBatch
from lightning_adv.adapters.data import count_examples, get_class_names
from lightning_adv.adapters.diagnostics import logits_differ_widely
from lightning_adv.adapters.model import ModelAdapter
from lightning_adv.attacks import PGD, Attack, Square
from lightning_adv.evaluation import diagnostics
from lightning_adv.evaluation.batch_size import BatchSizeLimit
from lightning_adv.evaluation.checkpoint import EvaluationCheckpoint, compute_model_digest
from lightning_adv.evaluation.chunking import ChunkBuilder, IndexedBatch, gather_first_examples
from lightning_adv.evaluation.config import EvaluationConfig, get_radius
from lightning_adv.evaluation.criteria import create_criterion
from lightning_adv.evaluation.progress import ProgressBar
from lightning_adv.evaluation.report import Report, get_versions
from lightning_adv.evaluation.results import UNION, ExampleResults, build_report, extract_results, select_worst_results
from lightning_adv.evaluation.state import TARGET_CLASS_COUNT, AttackRound, ChunkState, Stage
from lightning_adv.runner.attack_runner import AttackRunner
from lightning_adv.threats import NormBallRegion, Threat
from lightning_adv.utils.distributed import RankGroup
from lightning_adv.utils.module_state import preserve_model_state
from lightning_adv.utils.rng import create_keyed_generator, seed_model_rng

RunnerCache = dict[tuple[str, bool, bool, bool], AttackRunner]
"""Attack runners, which remember their validated backends. One cache can serve consecutive evaluations."""

_REFERENCE_ROW_COUNT = 4
_VALIDATION_ROW_COUNT = 32
# Two inputs of a random model are compared by the mean of this many samples.
_EOT_SAMPLES = 8
# Noise keys of one example: one for each random start and target rank.
_KEYS_PER_START = 1 + TARGET_CLASS_COUNT
_KEYS_PER_EXAMPLE = 64 * _KEYS_PER_START
# About how many attacks an adaptive recipe makes on each batch.
_ADAPTIVE_ATTACK_COUNT = 10


class Evaluator:
    """Evaluates one model on one data set. Every method is collective, but ranks may differ in their batch counts.

    Args:
        model: The module that the batches are bound to.
        device: The model's device.
        data: The source of the batches, for its length, batch size and class names.
        config: The settings.
        group: The ranks that share the data.
        pass_context: Returns the context for passes through the model, which every rank enters equally often.
        surrogate: The model that the attacks run on, for a transfer evaluation.
        runners: The runners of an earlier evaluation with the same settings.
        on_chunk: Called with a threat model's name and state after each chunk of which this rank has a part.
    """

    def __init__(
        self,
        model: nn.Module,
        device: torch.device,
        data: Any,
        config: EvaluationConfig,
        *,
        group: RankGroup | None = None,
        pass_context: Callable[[], AbstractContextManager[Any]] = nullcontext,
        surrogate: ModelAdapter | None = None,
        runners: RunnerCache | None = None,
        on_chunk: Callable[[str, ChunkState], None] | None = None,
    ) -> None:
        self._model = model
        self._device = device
        self._data = data
        self._config = config
        self._group = group or RankGroup()
        self._pass_context = pass_context
        self._surrogate = surrogate
        self._runners = {} if runners is None else runners
        self._on_chunk = on_chunk
        self._chunk_builder = ChunkBuilder(self._group) if config.needs_chunks else None
        self._diagnosis: diagnostics.Diagnosis | None = None
        self._checkpoint: EvaluationCheckpoint | None = None
        self._validation_batch: BoundBatch | None = None
        self._reference_summaries: dict[int, Tensor] = {}
        self._results: dict[str, list[ExampleResults]] = defaultdict(list)
        self._bars: dict[str, ProgressBar] = {}
        self._chunk_count = 0
        self._is_started = False
        self._is_finished = False
        self._start_time = time.monotonic()

    def add_batch(self, bound: BoundBatch, indices: Tensor) -> None:
        """Take one of this rank's batches, and evaluate the chunks that it completes.

        Args:
            bound: The batch, which must not change afterwards.
            indices: Each row's index in the data of all ranks, ascending, or -1 for padding. Shape: (batch_size,).
        """
        self._start(bound)
        assert self._diagnosis is not None
        if self._diagnosis.batch_size is None:
            bound = diagnostics.require_whole_batch(bound)
        is_excluded = bound.head.count_labels(bound.y).cpu() == 0
        is_excluded |= indices >= (self._config.max_examples or math.inf)
        batch = IndexedBatch(bound, indices.masked_fill(is_excluded, -1))
        if self._chunk_builder is None:
            self._evaluate_chunk(batch.drop_padding())
            return
        self._record_reference_summaries(batch)
        for chunk in self._chunk_builder.add_batch(batch):
            self._evaluate_chunk(chunk)

    def finish(self) -> None:
        """Evaluate the buffered examples. A second call does nothing."""
        if self._is_finished:
            return
        self._is_finished = True
        self._start(None)
        if self._chunk_builder is not None:
            for chunk in self._chunk_builder.flush():
                self._evaluate_chunk(chunk)
        elif not self._chunk_count:
            self._select_validation_batch([])
        self.close_progress_bars()

    def gather_results(self) -> dict[str, list[ExampleResults]]:
        """Return all ranks' results by threat model. Those over all threat models are first, under `UNION`."""
        gathered = self._group.gather(self._results)
        names = dict.fromkeys([UNION, *self._config.threats])
        return {name: [part for results in gathered for part in results[name]] for name in names}

    def build_report(self, results: dict[str, list[ExampleResults]], **conditions: Any) -> Report:
        """Return the report of `gather_results`. `conditions` adds to the settings that it states."""
        if self._diagnosis is None or not results[UNION]:
            raise ValueError("data is empty or all its labels are ignored; at least 1 example is required.")
        diagnosis = self._diagnosis
        if self._surrogate is not None:
            diagnosis = replace(diagnosis, findings=(*diagnosis.findings, diagnostics.TRANSFER_FINDING))
        conditions = {"device": self._device.type} | conditions
        seconds = time.monotonic() - self._start_time
        return build_report(results, self._config, diagnosis, get_class_names(self._data), conditions, seconds)

    def close_progress_bars(self) -> None:
        """Close the progress bars, also after an error. Not collective."""
        for bar in self._bars.values():
            bar.close()

    def delete_checkpoint(self) -> None:
        """Delete the files of `resume`, once the result is safe. Not collective."""
        if self._checkpoint is not None:
            self._checkpoint.delete_files()

    def _start(self, bound: BoundBatch | None) -> None:
        """Diagnose the model on this rank's first batch, or on none if the rank has no data."""
        if self._is_started:
            return
        self._is_started = True
        config = self._config
        if config.is_final or config.needs_chunks:
            local = None
            with self._enter_passes("checks"):
                if bound is not None:
                    local = diagnostics.diagnose_model(bound, config.is_adaptive, config.batch_size)
            diagnoses = [diagnosis for diagnosis in self._group.gather(local) if diagnosis is not None]
        else:
            diagnoses = [] if bound is None else [diagnostics.create_default_diagnosis(bound)]
        if not diagnoses:
            return
        diagnosis = diagnostics.merge_diagnoses(diagnoses)
        self._diagnosis = diagnosis
        self._criterion = create_criterion(diagnosis.task, diagnosis.output_count, config.targets, config.seed)
        self._limit = BatchSizeLimit(diagnosis.batch_size)
        example_count = count_examples(self._data)
        if example_count is not None and config.max_examples is not None:
            example_count = min(example_count, math.ceil(config.max_examples / self._group.size))
        self._expected_batches = math.ceil((example_count or 1) / (1 if bound is None else len(bound)))
        for name, (_, recipe, radii) in config.threats.items():
            title = f"{recipe.describe()} {name}".strip()
            self._bars[name] = ProgressBar(title, example_count, len(radii) or 1, config.show_progress)
        if config.resume is not None:
            models = [self._model] if self._surrogate is None else [self._model, self._surrogate.model]
            settings = config.describe_conditions() | {
                "recipes": [recipe.to_config() for _, recipe, _ in config.threats.values()],
                "options": [int(config.seed), config.keep_examples, config.maximize_loss, diagnosis.task.name],
                "models": [compute_model_digest(model) for model in models],
                "versions": get_versions(),
            }
            self._checkpoint = EvaluationCheckpoint(config.resume, settings)

    def _select_validation_batch(self, chunk: list[IndexedBatch]) -> None:
        """Have backends validated on the same examples on every rank, so that all ranks select the same backend."""
        count = _VALIDATION_ROW_COUNT
        if self._chunk_builder is None:
            count = min(count, getattr(self._data, "batch_size", None) or count)
        self._validation_batch = gather_first_examples(self._group, chunk, count)
        for runner in self._runners.values():
            runner.invalidate_backends()

    def _evaluate_chunk(self, chunk: list[IndexedBatch]) -> None:
        config = self._config
        if not self._chunk_count:
            self._select_validation_batch(chunk)
        members = {}
        for name, (threat, _, radii) in config.threats.items():
            state = self._create_state(chunk, threat)
            self._check_reference_summaries(state)
            if config.is_adaptive and not self._chunk_count:
                diagnostics.validate_binary_logits(state.diagnosis, state.clean_summary)
            # The examples of the first chunk may be logged.
            needs_examples = config.keep_examples or not self._chunk_count
            for fraction in self._run_recipe(name, state, needs_examples):
                self._bars[name].update_chunk(state, fraction)
            broken_at = self._compute_curve(name, chunk, state) if radii else None
            self._bars[name].finish_chunk(state)
            if chunk:
                members[name] = extract_results(state, broken_at, config.keep_examples, config.is_final)
                if self._on_chunk is not None:
                    self._on_chunk(name, state)
        if members and UNION not in members:
            members[UNION] = select_worst_results(list(members.values()))
        for name, results in members.items():
            self._results[name].append(results)
        self._chunk_count += 1

    def _create_state(self, chunk: list[IndexedBatch], threat: Threat) -> ChunkState:
        assert self._diagnosis is not None
        key = chunk[0].indices[:1].tolist() if chunk else []
        summary = self._summarize_batches([batch.bound for batch in chunk], None, key, "clean")
        return ChunkState(chunk, summary, threat, self._criterion, self._diagnosis, self._group)

    def _compute_curve(self, name: str, chunk: list[IndexedBatch], state: ChunkState) -> Tensor:
        """Return each example's smallest radius with a success: 0 if misclassified, and infinity if there is none.

        Success at one radius implies success at all larger ones. So below `eps` an example is attacked until the first
        failure, and above it until the first success.
        """
        threat, _, radii = self._config.threats[name]
        if not self._criterion.has_success:
            raise ValueError(f"curve= requires a classifier, not task={self._criterion.task.name!r}.")
        eps = get_radius(threat)
        position = radii.index(eps)
        broken_at = torch.full((len(state),), torch.inf, dtype=torch.float64)
        broken_at[state.progress.is_broken] = eps
        broken_at[state.progress.is_broken & (state.progress.name_indices == 0)] = 0
        steps = list(pairwise(radii[: position + 1]))[::-1] + [(radius, torch.inf) for radius in radii[position + 1 :]]
        for completed_runs, (radius, current) in enumerate(steps, 1):
            mask = broken_at == current
            part = self._create_state(_select_examples(chunk, mask), threat.scaled(radius / eps))
            for fraction in self._run_recipe(name, part, needs_examples=False):
                self._bars[name].update_chunk(state, completed_runs + fraction)
            broken_at[mask & torch.isin(state.indices, part.indices[part.progress.is_broken])] = radius
        return broken_at

    def _run_recipe(self, name: str, state: ChunkState, needs_examples: bool) -> Iterator[float]:
        """Run the threat model's recipe on `state`, and yield the completed fraction after each stage."""
        threat, recipe, _ = self._config.threats[name]
        diagnosis = state.diagnosis
        bpda_modes = {"bpda": [True], "both": [True, False]}.get(diagnosis.gradient_mode, [False])
        stages = [(stage, use_bpda) for use_bpda in bpda_modes for stage in recipe.stages(state)]
        if self._config.maximize_loss and recipe.is_adaptive and state.threat is threat:
            stages.append((_create_loss_stage(state), bpda_modes[-1]))
        if self._checkpoint is not None:
            self._checkpoint.restore_progress(state, self._probe_model(state))
        for stage, use_bpda in stages[state.progress.stage_count :]:
            state.use_bpda = use_bpda
            for attack_round in stage:
                self._run_round(name, state, attack_round)
            state.progress.stage_count += 1
            if self._checkpoint is not None and state.progress.stage_count < len(stages):
                self._checkpoint.save_if_due(state)
            elif self._checkpoint is not None:
                self._checkpoint.save_progress(state, include_examples=needs_examples or diagnosis.uses_eot)
            yield state.progress.stage_count / len(stages)
        if diagnosis.uses_eot:
            key = state.indices[:1].tolist()
            state.record_final_sample(self._summarize_batches(state.batches, state.progress.x_adv, key, "verdict"))

    def _run_round(self, name: str, state: ChunkState, attack_round: AttackRound) -> None:
        rows = state.remaining_rows if attack_round.rows is None else attack_round.rows
        ranks = torch.as_tensor(attack_round.target_ranks).expand(len(rows))
        total_count = len(rows)
        state.progress.round_count += 1
        if self._chunk_builder is not None:
            total_count = sum(self._group.gather(total_count))
            if not total_count:
                return
        start_count = attack_round.start_count
        runner = self._get_runner(name, state, attack_round, total_count * start_count)
        starts = torch.arange(start_count).repeat_interleave(len(rows))
        rows = rows.repeat(start_count)
        ranks = ranks.repeat(start_count)
        keys = ranks + _KEYS_PER_START * starts

        def attack_rows(batch_index: int, attempts: Tensor) -> None:
            offset, end = state.offsets[batch_index : batch_index + 2].tolist()
            sent_rows = rows[attempts]
            sent_attempts = attempts
            kept: Tensor | slice = slice(None)
            if state.diagnosis.batch_size is None:
                # The model receives its whole batch, and every row of it the target rank of these attempts.
                sent_rows = torch.arange(offset, end)
                sent_attempts = attempts[:1].expand(len(sent_rows))
                kept = rows[attempts] - offset
            bound = state.batches[batch_index][sent_rows - offset]
            noise_keys = state.indices[sent_rows] * _KEYS_PER_EXAMPLE + keys[sent_attempts]
            start = state.progress.x_adv[batch_index][sent_rows - offset] if attack_round.warm_start else None
            x_adv = self._attack_batch(
                runner, state, attack_round, bound, sent_rows, ranks[sent_attempts], noise_keys, start
            )
            summary = self._summarize_outputs(bound, x_adv, _EOT_SAMPLES if state.diagnosis.uses_eot else 1)
            state.record_attack(attack_round, batch_index, rows[attempts], x_adv[kept], summary[kept])

        batch_indices = torch.bucketize(rows, state.offsets, right=True) - 1
        with self._enter_passes(state.indices[:1].tolist(), state.progress.round_count):
            for batch_index in batch_indices.unique().tolist():
                attempts = (batch_indices == batch_index).nonzero()[:, 0]
                if state.diagnosis.batch_size is not None:
                    self._limit.map_batches(partial(attack_rows, batch_index), attempts)
                    continue
                for key in keys[attempts].unique():
                    attack_rows(batch_index, attempts[keys[attempts] == key])

    def _attack_batch(
        self,
        runner: AttackRunner,
        state: ChunkState,
        attack_round: AttackRound,
        bound: BoundBatch,
        rows: Tensor,
        ranks: Tensor,
        noise_keys: Tensor,
        start: Tensor | None,
    ) -> Tensor:
        """Return the adversarial examples of one round for `bound`, which holds the chunk's `rows`."""
        device = bound.x.device
        region = replace(bound.region, noise_keys=noise_keys.to(device))
        loss, reference = self._criterion.build_loss(attack_round.objective, bound.y, state.classes[rows], ranks)
        generator = create_keyed_generator(device, self._config.seed, "evaluate", state.progress.round_count)
        if self._surrogate is not None:
            # Success on the surrogate must not end the attack: larger losses transfer better.
            source = self._surrogate.bind(bound.batch, state.threat).with_options(region=region)
            return runner.maximize(source, attack_round.attack, loss, reference, generator, start)
        if runner.trial is not None and len(runner.trial[0]) > self._limit.size:
            runner.trial = runner.trial[0][: self._limit.size], runner.trial[1]
        if self._criterion.is_targeted:
            bound = replace(bound, y=reference)
        bound = bound.with_options(bpda=state.use_bpda, region=region)
        for factor, attack in attack_round.eps_schedule:
            assert isinstance(region, NormBallRegion)
            scaled = bound.with_options(region=replace(region, radius=region.radius * factor))
            start = runner.maximize(scaled, attack, loss, reference, generator, start)
        if not self._criterion.has_success:
            return runner.maximize(bound, attack_round.attack, loss, reference, generator, start)
        options = {"recheck_borderline": attack_round.recheck_borderline, "targeted": self._criterion.is_targeted}
        return runner.maximize_until_success(bound, attack_round.attack, loss, reference, generator, start, **options)

    def _get_runner(self, name: str, state: ChunkState, attack_round: AttackRound, row_count: int) -> AttackRunner:
        """Return the runner for a round of `row_count` rows on all ranks."""
        config = self._config
        attack = attack_round.attack
        is_adaptive = config.threats[name].recipe.is_adaptive
        # Backend validation compares single samples, and no backend but the eager one applies BPDA.
        needs_eager = state.diagnosis.uses_eot or state.use_bpda
        full_precision = needs_eager or attack_round.full_precision
        key = name, needs_eager, full_precision, attack.needs_gradient
        if key not in self._runners:
            self._runners[key] = AttackRunner(
                "full" if full_precision else config.precision,
                None if is_adaptive or self._group.rank else f"Evaluation attack {name}".strip(),
                backend="eager" if needs_eager else config.backend,
                expected_batches=self._expected_batches * (_ADAPTIVE_ATTACK_COUNT if is_adaptive else 1),
            )
        runner = self._runners[key]
        runner.nominal_batch_size = min(row_count, self._limit.size)
        runner.trial = None
        if self._validation_batch is not None and self._surrogate is None:
            runner.trial = self._validation_batch, _get_validation_attack(attack)
        return runner

    @contextmanager
    def _enter_passes(self, *key: object) -> Iterator[None]:
        """Enter the context for passes through the model. A random model's samples depend on `key` and the seed."""
        with self._pass_context(), preserve_model_state(self._model, self._device):
            seed_model_rng(self._config.seed, self._group.rank, key)
            yield

    def _summarize_outputs(self, bound: BoundBatch, x_adv: Tensor | None, sample_count: int = 1) -> Tensor:
        """Return the criterion's summary on the CPU, from the model's own outputs at `x_adv` or the clean inputs."""
        x = bound.x if x_adv is None else x_adv
        outputs = torch.stack([bound.logits(x.clone()) for _ in range(sample_count)]).mean(0)
        summary = self._criterion.summarize(outputs, bound.y).cpu()
        if self._config.is_final and summary.isnan().any():
            raise ValueError(
                f"The model returned a NaN logit on {'a clean' if x_adv is None else 'a perturbed'} input. Check its "
                "weights for NaN, and its logarithms, roots and divisions against the threat model's bounds."
            )
        return summary

    def _summarize_batches(self, bounds: list[BoundBatch], inputs: list[Tensor] | None, *key: object) -> Tensor:
        def summarize_rows(index: int, rows: Tensor) -> Tensor:
            return self._summarize_outputs(bounds[index][rows], None if inputs is None else inputs[index][rows])

        summaries = []
        with self._enter_passes(*key):
            for index, bound in enumerate(bounds):
                summaries += self._limit.map_batches(partial(summarize_rows, index), torch.arange(len(bound)))
        return torch.cat(summaries) if summaries else torch.empty(0, 0)

    def _probe_model(self, state: ChunkState) -> Tensor:
        """Return the summary at seeded random inputs within the threat model, which identifies the model."""
        generator = create_keyed_generator(self._device, "probe")
        regions = (state.threat.around(bound.x) for bound in state.batches)
        return self._summarize_batches(
            state.batches, [each.as_input(each.sample(generator)) for each in regions], "probe"
        )

    def _record_reference_summaries(self, batch: IndexedBatch) -> None:
        """Keep a few outputs of a batch that is buffered, to detect a model that changes in the meantime."""
        assert self._diagnosis is not None
        with self._enter_passes("reference"):
            if not self._diagnosis.is_random and (batch.indices >= 0).any():
                sample = batch.bound.take_first(min(_REFERENCE_ROW_COUNT, self._limit.size))
                summary = self._summarize_outputs(sample, None)
                self._reference_summaries |= zip(batch.indices.tolist(), summary, strict=False)
                self._reference_summaries.pop(-1, None)

    def _check_reference_summaries(self, state: ChunkState) -> None:
        indices = state.indices.tolist()
        rows = [row for row, index in enumerate(indices) if index in self._reference_summaries]
        references = [self._reference_summaries.pop(indices[row]) for row in rows]
        if references and logits_differ_widely(torch.stack(references), state.clean_summary[rows]):
            raise ValueError(
                "The model's outputs for some examples have changed since their batch arrived, and this evaluation "
                "attacks many batches together. Pass state that a hook or the step sets per batch in the batch "
                "instead, or use a single attack, as in RobustEvaluation(threat, test_attack=PGD(steps=20))."
            )


def _get_validation_attack(attack: Attack) -> Attack:
    """Return the attack with which a backend is validated for all attacks of the same kind."""
    if attack.needs_gradient:
        return PGD()
    return Square(steps=50) if isinstance(attack, Square) else attack


def _create_loss_stage(state: ChunkState) -> Stage:
    """Continue from each misclassified input to a larger loss, since the recipe stopped at the first success."""
    if not state.diagnosis.uses_eot and state.diagnosis.gradient_mode != "none":
        rows = state.progress.is_broken.nonzero()[:, 0]
        yield AttackRound("PGD", PGD(), "ce", rows, warm_start=True, overwrite_best=True, recheck_borderline=True)


def _select_examples(chunk: list[IndexedBatch], mask: Tensor) -> list[IndexedBatch]:
    """Return the examples in `mask`, which spans all batches. A batch that cannot be split is returned whole."""
    masks = mask.split([len(batch.bound) for batch in chunk]) if chunk else ()
    return [
        batch.select_rows(rows) if batch.bound.info.supports_any_batch_size else batch
        for batch, rows in zip(chunk, masks, strict=True)
        if rows.any()
    ]
