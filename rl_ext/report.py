"""The result of `evaluate_robustness`."""

import json
import math
import os
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any, NamedTuple

lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure
lazy from scipy.special import stdtrit

from lightning_adv.utils.imports import require_extra
from lightning_adv.utils.io import PathLike, atomic_write, read_json

CLEAN = "clean"
FORMAT_VERSION = 2


def create_figure() -> Figure:
    """Return an empty figure for `RobustnessReport.plot`."""
    with require_extra("rl"):
        from matplotlib.figure import Figure
    return Figure(figsize=(5.5, 3.8), layout="constrained")


class Episode(NamedTuple):
    """One evaluated episode.

    Attributes:
        attack: The adversary's name, or `"clean"`.
        eps: The radius.
        number: The index among the episodes of this attack and radius.
        reward: The undiscounted return, from `Monitor` if the environment has one.
        length: The number of steps.
        action_change: The mean change between consecutive actions: of a Box scaled to [-1, 1], or the fraction of
            discrete choices that differ.
        success: The final `info["is_success"]`, or `None` if the environment does not report it.
    """

    attack: str
    eps: float
    number: int
    reward: float
    length: int
    action_change: float
    success: bool | None = None


@dataclass(frozen=True, repr=False)
class RobustnessReport:
    """All episodes of an evaluation, and its settings. An attack's return is an upper bound on the true worst case."""

    episodes: list[Episode]
    settings: dict[str, Any]

    @property
    def clean_return(self) -> float:
        """The mean return without an attack."""
        return fmean(self._get_values("reward", CLEAN, 0.0))

    @property
    def worst_return(self) -> dict[float, float]:
        """The lowest mean return of any attack, by radius."""
        return {eps: self.mean_return(attack)[eps] for eps, attack in self.worst_attack.items()}

    @property
    def worst_attack(self) -> dict[float, str]:
        """The name of the attack with the lowest mean return, by radius."""
        curves = {attack: self.mean_return(attack) for attack in self.settings["attacks"]}
        return {eps: min((curve[eps], attack) for attack, curve in curves.items())[1] for eps in self.settings["eps"]}

    def mean_return(self, attack: str) -> dict[float, float]:
        """Return the mean return under `attack`, by radius."""
        return {eps: fmean(self._get_values("reward", attack, eps)) for eps in self.settings["eps"]}

    def action_change(self, attack: str = CLEAN, eps: float = 0.0) -> float:
        """Return the mean of `Episode.action_change`. Lower is smoother."""
        return fmean(self._get_values("action_change", attack, eps))

    def compute_interval(self, attack: str = CLEAN, eps: float = 0.0, confidence: float = 0.95) -> tuple[float, float]:
        """Return Student's t confidence interval of the mean return. It is infinite for a single episode.

        It covers the variation between episodes, not that between training seeds. For `attack="worst"`, each bound
        is the lowest of any attack's.
        """
        if not 0 < confidence < 1:
            raise ValueError(f"confidence must be between 0 and 1, not {confidence!r}.")
        if attack == "worst":
            intervals = [self.compute_interval(name, eps, confidence) for name in self.settings["attacks"]]
            return min(low for low, _ in intervals), min(high for _, high in intervals)
        returns = self._get_values("reward", attack, eps)
        if len(returns) < 2 or not all(map(math.isfinite, returns)):
            return -math.inf, math.inf
        quantile = float(stdtrit(len(returns) - 1, (1 + confidence) / 2))
        half_width = quantile * stdev(returns) / math.sqrt(len(returns))
        return fmean(returns) - half_width, fmean(returns) + half_width

    def compute_success_rate(self, attack: str = CLEAN, eps: float = 0.0) -> float | None:
        """Return the fraction of episodes that end with `info["is_success"]`, or `None` if no episode reports it.

        For `attack="worst"`, it is the lowest rate of any attack.
        """
        if all(episode.success is None for episode in self.episodes):
            return None
        attacks = self.settings["attacks"] if attack == "worst" else [attack]
        return min(fmean(map(bool, self._get_values("success", name, eps))) for name in attacks)

    def metrics(self) -> dict[str, float]:
        """Return the results as a flat dict for a logger. `_low` and `_high` are finite 95% confidence bounds."""
        metrics: dict[str, Any] = {"clean_return": self.clean_return, "action_change": self.action_change()}
        for name, curve in self._get_curves().items():
            metrics |= {f"{name}_return_{eps:g}": value for eps, value in curve.items()}
        cells = [(CLEAN, 0.0, ""), *(("worst", eps, f"_{eps:g}") for eps in self.settings["eps"])]
        for attack, eps, suffix in cells:
            low, high = self.compute_interval(attack, eps)
            if math.isfinite(low):
                metrics |= {f"{attack}_return{suffix}_low": low, f"{attack}_return{suffix}_high": high}
            metrics[f"{attack}_success_rate{suffix}"] = self.compute_success_rate(attack, eps)
        return {name: value for name, value in metrics.items() if value is not None}

    def plot(self, path: PathLike | None = None, *, ax: Axes | None = None) -> Axes:
        """Plot return against radius on `ax` or a new figure, and save it if `path` is given. Needs no display."""
        ax = ax or create_figure().subplots()
        for name, curve in self._get_curves().items():
            points = {0.0: self.clean_return} | curve
            style: Any = {"color": "black", "linewidth": 6, "alpha": 0.2} if name == "worst" else {"marker": "o"}
            ax.plot(list(points), list(points.values()), label=name.replace("$", r"\$"), **style)
        if self.settings["scale"] != 1:
            units = "multiples of scale"
        elif self.settings["normalised"] and not self.settings.get("raw_units"):
            units = "standard deviations"
        else:
            units = "observation units"
        ax.set(xlabel=f"radius ({units})", ylabel="mean return", title=self.settings["agent"])
        ax.legend()
        if path is not None:
            suffix = os.path.splitext(path)[1]
            with atomic_write(path if suffix else f"{os.fspath(path)}.png") as file:
                ax.figure.savefig(file, format=suffix[1:] or "png")  # type: ignore[union-attr]
        return ax

    def save(self, path: PathLike) -> None:
        """Write versioned JSON to a local path or an fsspec URL."""
        episodes = [episode._asdict() for episode in self.episodes]
        with atomic_write(path) as file:
            file.write(json.dumps({"format": FORMAT_VERSION, "settings": self.settings, "episodes": episodes}).encode())

    @classmethod
    def load(cls, path: PathLike) -> RobustnessReport:
        """Read a file that `save` wrote in this or an earlier release."""
        stored = read_json(path)
        try:
            if stored["format"] > FORMAT_VERSION:
                raise ValueError(f"{path} has format {stored['format']}, from a later release of lightning-adv.")
            report = cls([Episode(**episode) for episode in stored["episodes"]], stored["settings"])
            # Reads every attack and radius that the settings list.
            report.metrics()
        except (KeyError, TypeError, AttributeError) as error:
            raise ValueError(f"{path} is not a report written by RobustnessReport.save: {error!r}") from error
        return report

    def __repr__(self) -> str:
        curves = self._get_curves()
        success_rate = self.compute_success_rate()
        rows = [["eps", *curves, "95% CI of worst"]]
        for eps in self.settings["eps"]:
            returns = [f"{curve[eps]:.1f}" for curve in curves.values()]
            rows.append([f"{eps:g}", *returns, self._format_interval("worst", eps)])
        title = (
            f"{self.settings['agent']}: clean return {self.clean_return:.1f} {self._format_interval(CLEAN, 0.0)}, "
            f"action change {self.action_change():.3f}, {self.settings['n_episodes']} episodes per attack and radius"
        )
        if success_rate is not None:
            title += f", clean success rate {success_rate:.0%}"
            rows[0].append("worst success rate")
            for row, eps in zip(rows[1:], self.settings["eps"], strict=True):
                row.append(f"{self.compute_success_rate('worst', eps):.0%}")
        widths = [max(map(len, column)) + 2 for column in zip(*rows, strict=True)]
        return "\n".join([title, *("".join(map(str.rjust, row, widths, strict=True)) for row in rows)])

    def _format_interval(self, attack: str, eps: float) -> str:
        return "[{:.1f}, {:.1f}]".format(*self.compute_interval(attack, eps))

    def _get_curves(self) -> dict[str, dict[float, float]]:
        return {"worst": self.worst_return} | {name: self.mean_return(name) for name in self.settings["attacks"]}

    def _get_values(self, field: str, attack: str, eps: float) -> list[Any]:
        if attack != CLEAN and attack not in self.settings["attacks"]:
            raise KeyError(f"attack must be one of this report's attacks {self.settings['attacks']}, not {attack!r}.")
        cell = (CLEAN, 0.0) if eps == 0 or attack == CLEAN else (attack, eps)
        values = [getattr(episode, field) for episode in self.episodes if (episode.attack, episode.eps) == cell]
        if not values:
            raise KeyError(f"There is no episode for attack={attack!r} at eps={eps!r}; eps has {self.settings['eps']}.")
        return values
