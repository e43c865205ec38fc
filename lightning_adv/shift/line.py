"""Accuracy on the line (Miller et al., 2021): accuracy under a shift, as predicted by accuracy without it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
lazy from matplotlib.axes import Axes
lazy from scipy.stats import linregress, logistic, norm, t

from lightning_adv.stats import binomial
from lightning_adv.utils.imports import require_extra
from lightning_adv.utils.validation import validate_int

Scale = Literal["probit", "logit"]
_TICKS = np.array([0.1, 1, 5, 10, 20, 30, 40, 50, 60, 70, 80, 90, 95, 98, 99, 99.9]) / 100


@dataclass(frozen=True, eq=False)
class AccuracyLine:
    """A least-squares line through the baseline models' accuracies, on a probit or logit scale.

    Its t intervals assume independent models. Checkpoints of one run are not independent.
    """

    source: np.ndarray
    shifted: np.ndarray
    scale: Scale
    confidence: float
    sizes: tuple[int, int] | None
    slope: float
    intercept: float
    slope_interval: tuple[float, float]
    intercept_interval: tuple[float, float]
    r_squared: float

    def predict(self, source: Any) -> np.ndarray:
        """Return the expected shifted accuracy of a baseline model with source accuracy `source`."""
        return _get_link(self.scale).cdf(self.intercept + self.slope * self._transform(source, 0))

    def interval(self, source: Any, *, of: Literal["line", "model"] = "line") -> tuple[np.ndarray, np.ndarray]:
        """Return the confidence interval of `predict` (`"line"`) or the prediction interval of a new baseline."""
        if of not in ("line", "model"):
            raise ValueError(f"of must be 'line' or 'model', not {of!r}.")
        x = self._transform(self.source, 0)
        y = self._transform(self.shifted, 1)
        query = self._transform(source, 0)
        variance = np.square(y - self.intercept - self.slope * x).sum() / (len(x) - 2)
        leverage = (1 + (query - x.mean()) ** 2 / x.var()) / len(x) + (of == "model")
        center = self.intercept + self.slope * query
        half_width = _compute_t_quantile(self.confidence, len(x)) * np.sqrt(variance * leverage)
        link = _get_link(self.scale)
        return link.cdf(center - half_width), link.cdf(center + half_width)

    def effective_robustness(self, source: Any, shifted: Any) -> np.ndarray:
        """Return the shifted accuracy minus the prediction of the line, as a fraction (Taori et al., 2020)."""
        return _validate_accuracies(shifted) - self.predict(source)

    def plot(self, others: Mapping[str, tuple[Any, Any]] | None = None, axes: Axes | None = None) -> Axes:
        """Plot the baselines, the line with its confidence band, and `others`: (source, shifted) accuracies by name.

        With `sizes`, each point has Clopper-Pearson intervals. Requires matplotlib.
        """
        with require_extra("plots"):
            from matplotlib.figure import Figure

        axes = axes or Figure(figsize=(6.4, 4.6), layout="constrained").subplots()
        named = [("baselines", (self.source, self.shifted)), *(others or {}).items()]
        handles: list[Any] = []
        for _, pair in named:
            points = [np.atleast_1d(self._transform(values, axis)) for axis, values in enumerate(pair)]
            xerr, yerr = (self._compute_error_bars(pair[axis], axis) for axis in (0, 1))
            handles.append(axes.errorbar(points[0], points[1], yerr, xerr, "o", markersize=4, elinewidth=0.5))
        grid = np.linspace(*axes.get_xlim(), 100)
        handles += axes.plot(grid, self.intercept + self.slope * grid, "k", linewidth=1)
        link = _get_link(self.scale)
        low, high = (self._transform(end, 1) for end in self.interval(link.cdf(grid)))
        handles.append(axes.fill_between(grid, low, high, color="k", alpha=0.1, linewidth=0))
        axes.set_xlim(grid[0], grid[-1])
        for plot_axis, name in ((axes.xaxis, "source"), (axes.yaxis, "shifted")):
            first, last = link.cdf(plot_axis.get_view_interval())
            ticks = _TICKS[(first <= _TICKS) & (last >= _TICKS)]
            ticks = ticks if len(ticks) > 2 else np.linspace(first, last, 6)[1:-1].round(4)
            plot_axis.set_ticks(link.ppf(ticks), [f"{100 * tick:g}" for tick in ticks])
            plot_axis.set_label_text(f"{name} accuracy (%, {self.scale} scale)")
        fit = [f"slope {self.slope:.2f}, R² {self.r_squared:.2f}", f"{self.confidence:.0%} band of the line"]
        legend = axes.legend(handles, ["."] * len(handles))
        # Set afterwards, since a legend hides names that start with an underscore and reads $...$ as math.
        for text, name in zip(legend.get_texts(), [name for name, _ in named] + fit, strict=True):
            text.set(text=name, parse_math=False)
        return axes

    def _transform(self, accuracy: Any, axis: int) -> np.ndarray:
        return _apply_link(accuracy, self.scale, None if self.sizes is None else self.sizes[axis])

    def _compute_error_bars(self, accuracy: Any, axis: int) -> np.ndarray | None:
        if self.sizes is None:
            return None
        size = self.sizes[axis]
        fractions = np.atleast_1d(_validate_accuracies(accuracy))
        ends = np.stack(binomial.compute_interval((fractions * size).round(), size, self.confidence))
        return np.abs(self._transform(ends, axis) - self._transform(fractions, axis))


def accuracy_line(
    source: Any,
    shifted: Any,
    *,
    scale: Scale = "probit",
    confidence: float = 0.95,
    sizes: tuple[int, int] | None = None,
) -> AccuracyLine:
    """Fit the line to baseline models. Exclude the models whose effective robustness is to be measured.

    Args:
        source: Each model's accuracy, from 0 to 1, on held-out data from the training distribution.
        shifted: Its accuracy on the shifted data.
        scale: `"probit"` or `"logit"`.
        confidence: The level of all intervals.
        sizes: The numbers of examples in the two test sets. An accuracy of 0 or 1, which either scale maps to
            infinity, is offset by half an example, or without `sizes` by 0.0001.

    Examples:
        >>> line = accuracy_line([0.6, 0.7, 0.8, 0.9], [0.41, 0.50, 0.63, 0.78])
        >>> print(f"{line.slope:.2f} {line.effective_robustness(0.8, 0.7):+.2f}")
        0.98 +0.07
    """
    source = _validate_accuracies(source)
    shifted = _validate_accuracies(shifted)
    if source.ndim != 1 or source.shape != shifted.shape or len(source) < 3:
        raise ValueError(
            "source and shifted must be vectors of one length with the accuracies of at least 3 models, "
            f"not shapes {source.shape} and {shifted.shape}."
        )
    binomial.validate_confidence(confidence)
    counts = (None, None) if sizes is None else [validate_int(size, "Each of sizes", 1) for size in sizes]
    x, y = (_apply_link(values, scale, count) for values, count in zip((source, shifted), counts, strict=True))
    if np.ptp(x) == 0:
        raise ValueError("All models have the same source accuracy, so there is no slope. Add weaker or stronger ones.")
    fit = linregress(x, y)
    quantile = _compute_t_quantile(confidence, len(x))

    def compute_interval(value: float, error: float) -> tuple[float, float]:
        return float(value - quantile * error), float(value + quantile * error)

    intervals = compute_interval(fit.slope, fit.stderr), compute_interval(fit.intercept, fit.intercept_stderr)
    line = float(fit.slope), float(fit.intercept)
    return AccuracyLine(source, shifted, scale, confidence, sizes, *line, *intervals, float(fit.rvalue**2))


def _validate_accuracies(values: Any) -> np.ndarray:
    fractions = np.array(values.tolist() if hasattr(values, "tolist") else values, dtype=float)
    if (invalid := fractions[~((fractions >= 0) & (fractions <= 1))]).size:
        raise ValueError(f"Accuracies must be fractions from 0 to 1, not {invalid[0]:g}. Divide percentages by 100.")
    return fractions


def _apply_link(accuracy: Any, scale: Scale, size: int | None) -> np.ndarray:
    offset = 1e-4 if size is None else 0.5 / size
    fractions = _validate_accuracies(accuracy)
    return _get_link(scale).ppf(fractions + offset * (fractions == 0) - offset * (fractions == 1))


def _get_link(scale: Scale) -> Any:
    if scale not in ("probit", "logit"):
        raise ValueError(f"scale must be 'probit' or 'logit', not {scale!r}.")
    return norm if scale == "probit" else logistic


def _compute_t_quantile(confidence: float, model_count: int) -> float:
    return t.ppf((1 + confidence) / 2, model_count - 2)
