"""The validated settings of an evaluation."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, count
from typing import Any, NamedTuple, cast

import torch

from lightning_adv.attacks import Attack, WorstOf
from lightning_adv.backends.base import BackendName, Precision, validate_backend_name, validate_precision
from lightning_adv.evaluation.criteria import TargetSpec
from lightning_adv.evaluation.recipes import AttackList, AutoAttack, Ensemble, Recipe
from lightning_adv.evaluation.recipes.attack_list import create_transfer_recipe
from lightning_adv.tasks.objectives import ObjectiveName
from lightning_adv.threats import NormBall, Threat, Transformations
from lightning_adv.utils.config import UnknownConfigError
from lightning_adv.utils.io import PathLike
from lightning_adv.utils.validation import validate_int, validate_non_negative

AttackSpec = Recipe | Attack | dict[str, Any] | list[Attack | dict[str, Any]] | str
"""`"ensemble"`, `"autoattack"`, a recipe, an attack or a list of attacks. A mapping is the config of an object."""

CurveSpec = bool | list[float | str] | tuple[float | str, ...]
"""Further values of `eps` to evaluate. `True` selects the eighths of the threat model's."""

ThreatSpec = Threat | Sequence[Threat | dict[str, Any]] | dict[str, Any]
"""A threat model or its config, or several in a list or by name."""

_RECIPE_NAMES = {cls.__name__.lower() for cls in (Ensemble, AutoAttack)}
_TRANSFORMATION_TRIES = 100


class ThreatConfig(NamedTuple):
    """A threat model that is not a union, its recipe, and the ascending `radii` of its curve, if any."""

    threat: Threat
    recipe: Recipe
    radii: tuple[float, ...] = ()


@dataclass(frozen=True, kw_only=True, eq=False)
class EvaluationConfig:
    """The settings of one evaluation. See `evaluate` for those that it shares.

    Attributes:
        threats: The members of the union by name, or one threat model under `""`.
        is_final: Whether the result becomes a report. The model is then always diagnosed, and NaN outputs and empty
            data are errors. In validation a NaN output counts as a misclassification, so that training can continue.
        always_chunk: Whether to buffer batches into chunks even if no recipe requires it.
        maximize_loss: Whether to continue on misclassified examples, so that the robust loss is meaningful.
    """

    threats: dict[str, ThreatConfig]
    seed: int = 0
    precision: Precision = "auto"
    backend: BackendName = "auto"
    batch_size: int | None = None
    max_examples: int | None = None
    targets: TargetSpec | None = None
    keep_examples: bool = False
    resume: PathLike | None = None
    show_progress: bool = False
    is_final: bool = True
    always_chunk: bool = False
    maximize_loss: bool = False

    def __post_init__(self) -> None:
        validate_precision(self.precision)
        validate_backend_name(self.backend)
        for name in ("batch_size", "max_examples"):
            if getattr(self, name) is not None:
                validate_int(getattr(self, name), name, 1)

    @property
    def first_threat(self) -> Threat:
        """The threat model that a batch is checked against when it arrives."""
        return next(iter(self.threats.values())).threat

    @property
    def is_adaptive(self) -> bool:
        """Whether any recipe adapts to the model's diagnosis."""
        return any(config.recipe.is_adaptive for config in self.threats.values())

    @property
    def needs_gradient(self) -> bool:
        """Whether a model without an input gradient is an error."""
        return any(config.recipe.needs_gradient for config in self.threats.values())

    @property
    def needs_chunks(self) -> bool:
        """Whether all ranks must process each chunk together. If not, a batch can be attacked when it arrives."""
        has_curve = any(config.radii for config in self.threats.values())
        return self.always_chunk or self.is_adaptive or has_curve or self.resume is not None

    def describe_conditions(self) -> dict[str, Any]:
        """Return the settings that a report states in addition to the threat model, the attack and the seed."""
        conditions = {"precision": self.precision, "backend": self.backend, "max_examples": self.max_examples}
        return {name: value for name, value in conditions.items() if value is not None}


def resolve_threats(spec: ThreatSpec) -> dict[str, Threat]:
    """Return the threat models in `spec` by name, with unions split into their members. A single one is named `""`."""
    given: list[tuple[str | None, Threat]]
    if isinstance(spec, Mapping) and not isinstance(spec.get("name"), str):
        given = [(str(name), Threat.from_config(threat)) for name, threat in spec.items()]
    elif isinstance(spec, list | tuple):
        given = [(None, Threat.from_config(threat)) for threat in spec]
    else:
        given = [("", Threat.from_config(cast(Threat, spec)))]
    threats: dict[str, Threat] = {}
    for prefix, threat in given:
        for member in threat.members:
            name = prefix
            if name is None or member is not threat:
                name = "/".join(filter(None, [prefix, _format_threat_name(member)]))
            candidates = chain([name], (f"{name}_{number}" for number in count(2)))
            threats[next(each for each in candidates if each not in threats)] = member.for_any_batch()
    if not threats:
        raise ValueError(f"threat={spec!r} is empty; at least 1 threat model is required.")
    return threats


def create_threat_config(
    threat: Threat, attack: AttackSpec, objective: ObjectiveName, curve: CurveSpec = False, is_transfer: bool = False
) -> ThreatConfig:
    """Return the validated settings for one threat model."""
    recipe = _resolve_recipe(attack, objective)
    if isinstance(recipe, Ensemble) and isinstance(threat, Transformations):
        recipe = AttackList((WorstOf(tries=max(round(_TRANSFORMATION_TRIES * recipe.effort), 2)),))
    if is_transfer and recipe.is_adaptive:
        if not isinstance(recipe, Ensemble):
            raise ValueError(f"surrogate= takes the default attack, one attack or a list, not {recipe.describe()}.")
        recipe = create_transfer_recipe(threat, recipe.effort)
    recipe.validate_threat(threat)
    return ThreatConfig(threat, recipe, _resolve_radii(curve, threat))


def validate_targets(targets: Any) -> TargetSpec | None:
    """Return `targets`, with a sequence of classes as a CPU tensor."""
    if targets is None or (isinstance(targets, str) and targets in ("random", "least_likely")):
        return targets  # type: ignore[return-value]
    if not isinstance(targets, str):
        values = torch.as_tensor(targets).cpu()
        if values.ndim <= 1 and not values.is_floating_point() and values.dtype != torch.bool:
            return values.long() if values.ndim else int(values)
    raise ValueError(
        f"targets must be 'random', 'least_likely', a class index or one class index per example, not {targets!r}."
    )


def get_radius(threat: Threat) -> float:
    """Return a norm ball's `eps`, or the largest if each feature has its own."""
    assert isinstance(threat, NormBall)
    return float(torch.as_tensor(threat.eps, dtype=torch.float64, device="cpu").max())


def _format_threat_name(threat: Threat) -> str:
    config = threat.to_config()
    sizes = [f"{config[key]:.3g}" for key in ("eps", "k", "size") if isinstance(config.get(key), int | float)]
    return "_".join([config["name"].lower(), *sizes])


def _resolve_recipe(attack: AttackSpec, objective: ObjectiveName) -> Recipe:
    config: Any = {"name": attack} if isinstance(attack, str) else attack
    if isinstance(config, Recipe) or (isinstance(config, Mapping) and str(config.get("name")).lower() in _RECIPE_NAMES):
        return Recipe.from_config(config)
    try:
        return AttackList(tuple(config) if isinstance(config, list | tuple) else (config,), objective)
    except UnknownConfigError as error:
        raise ValueError(
            f"attack must be 'ensemble', 'autoattack' or an attack such as PGD(steps=20), or a list of attacks, "
            f"not {attack!r}."
        ) from error


def _resolve_radii(curve: CurveSpec, threat: Threat) -> tuple[float, ...]:
    """Return the radii of `curve` and the threat model's own, ascending and without 0."""
    if curve is False:
        return ()
    if not isinstance(threat, NormBall) or not (eps := get_radius(threat)):
        raise ValueError(f"curve={curve!r} requires Linf, L2 or L1 with a radius above 0, not {threat!r}.")
    if curve is True:
        radii = [eps * index / 8 for index in range(8)]
    elif isinstance(curve, Iterable) and not isinstance(curve, str):
        radii = [validate_non_negative(radius, "Each radius of curve") for radius in curve]
    else:
        raise ValueError(f"curve must be True, False or a list of radii, not {curve!r}.")
    return tuple(sorted({eps, *(radius for radius in radii if radius and not math.isclose(radius, eps, rel_tol=1e-6))}))
