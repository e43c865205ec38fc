"""Complete L-inf verification: bound propagation, then an attack, then a mixed-integer program."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, cast

import numpy as np
import torch
from scipy import sparse
from torch import Tensor, nn
from tqdm.auto import tqdm

from lightning_adv.adapters.bound_batch import BoundBatch
from lightning_adv.adapters.data import count_examples, iterate_batches
from lightning_adv.adapters.forward import Forward
from lightning_adv.attacks import PGD, Attack
from lightning_adv.certificates.bounds import ReducedNetwork
from lightning_adv.certificates.network import Affine, Array, Network
from lightning_adv.certificates.program import find_candidate
from lightning_adv.certificates.tracing import UnsupportedModel, trace
from lightning_adv.certificates.validation import bind_batch, create_adapter, reject_nan
from lightning_adv.certificates.verification_report import Verdict, Verification
from lightning_adv.maximization.base import Score
from lightning_adv.tasks import Multiclass, TaskName
from lightning_adv.threats import Linf, NormBall, NormBallRegion, Threat
from lightning_adv.utils.batches import Key
from lightning_adv.utils.module_state import preserve_model_state
from lightning_adv.utils.rng import create_keyed_generator
from lightning_adv.utils.validation import parse_number

_DEFAULT_ATTACK = PGD(steps=30)
# As fractions of the largest logit: the largest error of the traced network, and the smallest margin of a proof.
_MAX_TRACE_ERROR = 1e-3
_MIN_MARGIN = 1e-5
# The margin also has to be this many times the largest observed error.
_OBSERVED_ERROR_FACTOR = 8


def verify(
    model: nn.Module,
    data: Any,
    threat: Threat | dict[str, Any],
    *,
    time_limit: float = 60.0,
    attack: Attack | None = _DEFAULT_ATTACK,
    progress: bool | None = None,
    forward: Forward | None = None,
    input_key: Key | None = None,
    label_key: Key | None = None,
    task: TaskName | None = None,
) -> Verification:
    """For each example, prove that no input within `threat` is misclassified, or find one that is.

    Args:
        model: A small piecewise-linear classifier. It runs in eval mode and is not modified.
        data: A loader, or one batch such as `(x, y)`.
        threat: A `Linf` threat.
        time_limit: Seconds for each example.
        attack: Looks for a counterexample before the solver does. It saves time, and `None` skips it.
        progress: Whether to show a progress bar. By default a terminal gets one.
        forward: The method, submodule or function that returns the logits, if calling `model` on the input does not.
        input_key: The index or key of the input in a batch, if it is not first or under a common key.
        label_key: The same for the label.
        task: The task, if the shapes of logits and labels do not determine it.

    Raises:
        UnsupportedModel: The model is too large, or has a layer that is not piecewise linear. The message names it.

    Examples:
        >>> from lightning_adv import Linf
        >>> x, y = torch.tensor([[0.9, 0.1], [0.55, 0.45]]), torch.tensor([0, 0])
        >>> [verdict.status for verdict in verify(torch.nn.ReLU(), (x, y), Linf(0.1)).verdicts]
        ['robust', 'counterexample']
    """
    threat = Threat.from_config(threat)
    if not isinstance(threat, Linf):
        raise ValueError(f"The verifier requires a Linf threat, not {type(threat).__name__}. For L2, use certify().")
    if not (time_limit := parse_number(time_limit, "time_limit")) > 0:
        raise ValueError(f"time_limit must be above 0 seconds, not {time_limit}.")
    attack = None if attack is None else Attack.from_config(attack)
    batches, threat = _split_data(data, threat)
    adapter = create_adapter(model, forward=forward, input_key=input_key, label_key=label_key, task=task)
    networks: dict[torch.Size, Network] = {}
    verdicts: list[Verdict] = []
    with tqdm(desc="Verifying", unit=" examples", disable=None if progress is None else not progress) as bar:
        for batch in batches:
            bound = bind_batch(adapter, batch).with_options(threat=threat)
            with preserve_model_state(model, bound.x.device):
                shape = bound.region.center.shape[1:]
                if shape not in networks:
                    networks[shape] = Network(trace(bound[:1]))
                for row, tolerance in enumerate(_measure_tolerances(networks[shape], bound)):
                    start = time.monotonic()
                    verifier = _ExampleVerifier(networks[shape], bound[row : row + 1], tolerance, start + time_limit)
                    verdicts.append(verifier.verify(attack)._replace(seconds=time.monotonic() - start))
                    bar.update()
    return Verification(verdicts, threat)


def _split_data(data: Any, threat: NormBall) -> tuple[Iterator[Any], Threat]:
    """Return the batches and their threat. If `eps` can be one radius per example, the data stays in one batch."""
    count = count_examples(data)
    if not isinstance(threat.eps, Tensor) or threat.per == "feature" or count is None:
        return iterate_batches(data), threat
    if len(threat.eps) == count:
        return iterate_batches(data, count), threat
    return iterate_batches(data), threat.for_any_batch()


@dataclass
class _ExampleVerifier:
    """Verifies a batch of one example. A proof requires all margins to be below `-tolerance`."""

    network: Network
    example: BoundBatch
    tolerance: float
    deadline: float

    @property
    def region(self) -> NormBallRegion:
        return cast(NormBallRegion, self.example.region)

    def verify(self, attack: Attack | None) -> Verdict:
        if (verdict := self._confirm_counterexample(self.example.x, "input")) is not None:
            return verdict
        center = self.region.center
        lower, upper = (_to_flat_array(self.region.project(center + end))[0] for end in (-math.inf, math.inf))
        logit_margins = _build_margins(self.example)
        try:
            reduced = ReducedNetwork(self.network, lower, upper, self.deadline, torch.finfo(center.dtype).eps)
            margins = logit_margins.compose(reduced.logits)
            upper_bounds = reduced.compute_upper_bound(margins)
        except TimeoutError:
            return Verdict("out of time", "bounds")
        # Rounding can be much larger elsewhere in the box than at the points at which it was observed.
        thresholds = -np.maximum(self.tolerance, logit_margins.absolute_matrix @ reduced.logit_errors)
        undecided = [row for row in np.argsort(-upper_bounds) if not upper_bounds[row] < thresholds[row]]
        if not undecided:
            return Verdict("robust", "bounds")
        if attack is not None:
            maximum = attack.maximize(self._compute_score, self.region, create_keyed_generator(center.device, "attack"))
            if (verdict := self._confirm_counterexample(self.region.project(maximum.point), "attack")) is not None:
                return verdict
        try:
            return self._run_solver(reduced, margins[undecided], thresholds[undecided])
        except TimeoutError:
            return Verdict("out of time", "solver")

    def _run_solver(self, reduced: ReducedNetwork, margins: Affine, thresholds: Array) -> Verdict:
        proven = True
        for row, threshold in enumerate(thresholds):
            # The first feasible point is nearly always a counterexample. Otherwise the maximum may be one.
            for maximize in (False, True):
                candidate = find_candidate(reduced, margins[[row]], threshold, self.deadline, maximize)
                if candidate is None:
                    break
                proven = False
                center = self.region.center
                x = torch.from_numpy(candidate).to(center.dtype).to(center.device).view(center.shape)
                if (verdict := self._confirm_counterexample(self.region.project(x), "solver")) is not None:
                    return verdict
        return Verdict("robust" if proven else "borderline", "solver")

    def _compute_score(self, x: Tensor) -> Score:
        logits = self.example.logits(x.clone())
        task = self.example.head
        return Score(task.margin(logits, self.example.y), ~task.is_correct(logits, self.example.y))

    def _confirm_counterexample(self, x: Tensor, step: Literal["input", "attack", "solver"]) -> Verdict | None:
        """Return a verdict if the model itself misclassifies `x`."""
        x = self.region.as_input(x)
        if self.example.head.is_correct(reject_nan(self.example.logits(x.clone())), self.example.y):
            return None
        return Verdict("counterexample", step, x[0].to("cpu", copy=True))


def _to_flat_array(batch: Tensor) -> Array:
    return batch.reshape(len(batch), -1).cpu().double().numpy()


def _build_margins(example: BoundBatch) -> Affine:
    """Return the map from the logits to values that are all negative if the prediction is correct."""
    label = example.head.to_hard_labels(example.y)[0].cpu().numpy()
    identity = np.eye(example.info.class_count)
    if isinstance(example.head, Multiclass):
        rows = np.delete(identity - identity[label], label, 0)
    else:
        rows = identity * (1 - 2 * label)
    return Affine(sparse.csr_array(rows), np.zeros(len(rows)))


def _measure_tolerances(network: Network, bound: BoundBatch) -> list[float]:
    """Return the margin that covers each example's observed rounding error. Raises if `network` is not the model.

    The two are compared at the inputs and at random points around them, on the whole batch.
    """
    generator = create_keyed_generator(bound.x.device, "comparison")
    inputs = [bound.x, *(bound.region.as_input(bound.region.sample(generator)) for _ in range(2))]
    model_logits = np.stack([_to_flat_array(reject_nan(bound.logits(x.clone()))) for x in inputs])
    if not np.isfinite(model_logits).all():
        raise ValueError("The model returned an infinite logit, and the verifier requires finite ones.")
    traced_logits = np.stack([network(_to_flat_array(x)) for x in inputs])
    difference = model_logits - traced_logits
    if isinstance(bound.head, Multiclass):  # A log-softmax shifts all logits equally.
        difference -= difference.mean(2, keepdims=True)
    errors = np.abs(difference).max((0, 2))
    magnitudes = np.abs(traced_logits).max((0, 2))
    if not errors.max() <= _MAX_TRACE_ERROR * magnitudes.max():
        raise UnsupportedModel(
            f"The model's logits differ by {errors.max():.3g} from those of the operations traced on one example. Its "
            "forward pass may depend on the rest of the batch, on earlier calls or on code outside PyTorch, lose "
            "precision by cancellation, or return probabilities without a final softmax or sigmoid."
        )
    return np.maximum(_MIN_MARGIN * magnitudes, _OBSERVED_ERROR_FACTOR * errors).tolist()
