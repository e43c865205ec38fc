"""A network restricted to a box of inputs: stable ReLUs are folded into affine maps, and the others are bounded."""

import time
from typing import NamedTuple

import numpy as np
from scipy import sparse

from lightning_adv.certificates.network import Affine, Array, Network

_ROWS_PER_BLOCK = 256


class UnstableLayer(NamedTuple):
    """The ReLUs of one layer whose input can have either sign.

    Their outputs, divided by `upper`, are the variables from index `first_variable` on.
    """

    pre_activation: Affine
    lower: Array
    upper: Array
    first_variable: int


class ReducedNetwork:
    """The function of `network` on the box [`lower`, `upper`], in variables that each range over [0, 1].

    The variables are the inputs that are not fixed, and then the unstable ReLUs. Raises `TimeoutError` at `deadline`.

    Attributes:
        logit_errors: For each logit, the worst-case effect in the box of a relative rounding error of `machine_epsilon`
            in every term of every layer.
    """

    def __init__(self, network: Network, lower: Array, upper: Array, deadline: float, machine_epsilon: float) -> None:
        self.unstable_layers: list[UnstableLayer] = []
        self.width = 0
        self._deadline = deadline
        self.inputs = self._add_variables(upper > lower, upper - lower) + lower
        values = self.inputs
        errors = np.zeros_like(lower)

        def compute_errors(layer: Affine) -> Array:
            input_errors = errors + machine_epsilon * np.maximum(np.abs(lower), np.abs(upper))
            return layer.absolute_matrix @ input_errors[: layer.width] + machine_epsilon * np.abs(layer.offset)

        for layer in network.layers:
            layer_lower, layer_upper = _compute_interval(layer, lower, upper)
            candidates = np.flatnonzero(layer_upper > 0)
            pre_activation = layer[candidates].compose(values)
            # Tighten the upper bounds of the units that may be inactive, then the lower bounds of those still unstable.
            rows = np.flatnonzero(layer_lower[candidates] < 0)
            units = candidates[rows]
            layer_upper[units] = np.minimum(layer_upper[units], self.compute_upper_bound(pre_activation[rows]))
            rows = rows[layer_upper[units] > 0]
            units = candidates[rows]
            layer_lower[units] = np.maximum(layer_lower[units], -self.compute_upper_bound(pre_activation[rows] * -1.0))
            unstable = (layer_lower < 0) & (layer_upper > 0)
            if unstable.any():
                bounds = layer_lower[unstable], layer_upper[unstable]
                self.unstable_layers.append(UnstableLayer(pre_activation[unstable[candidates]], *bounds, self.width))
            active = _build_scatter(candidates, len(layer), layer_lower[candidates] >= 0).compose(pre_activation)
            values = Affine.stack([values, active + self._add_variables(unstable, layer_upper)])
            # An inactive unit passes on only the part of its error that can lift it above 0.
            errors = np.append(errors, np.maximum(compute_errors(layer) + np.minimum(layer_upper, 0), 0))
            lower = np.append(lower, np.maximum(layer_lower, 0))
            upper = np.append(upper, np.maximum(layer_upper, 0))
        self.logits = network.logits.compose(values)
        self.logit_errors = compute_errors(network.logits)

    def compute_upper_bound(self, value: Affine) -> Array:
        """Return the smallest of the interval bound and two linear relaxation bounds on each row of `value`."""
        bound = _compute_interval(value, np.zeros(value.width), np.ones(value.width))[1]
        if not self.unstable_layers:
            return bound
        for start in range(0, len(value), _ROWS_PER_BLOCK):
            if time.monotonic() > self._deadline:
                raise TimeoutError
            rows = slice(start, start + _ROWS_PER_BLOCK)
            block = value[rows]
            linear_bounds = [self._compute_linear_bound(block, parallel) for parallel in (True, False)]
            bound[rows] = np.min([bound[rows], *linear_bounds], 0)
        return bound

    def _compute_linear_bound(self, value: Affine, parallel: bool) -> Array:
        """Substitute linear bounds for the ReLUs, last layer first.

        The upper line is the chord. The lower is parallel to it (Wong and Kolter), or has slope 0 or 1 (CROWN).
        """
        weights = value.pad_matrix(self.width).toarray()
        bound = value.offset.copy()
        for pre_activation, lower, upper, first in reversed(self.unstable_layers):
            layer_weights = weights[:, first : first + len(pre_activation)] / upper
            chord = upper / (upper - lower)
            bound -= np.maximum(layer_weights, 0) @ (chord * lower)
            slopes = layer_weights * (chord if parallel else np.where(layer_weights > 0, chord, upper > -lower))
            bound += slopes @ pre_activation.offset
            weights = weights[:, :first] + slopes @ pre_activation.pad_matrix(first)
        return bound + np.maximum(weights, 0).sum(1)

    def _add_variables(self, mask: np.ndarray, scale: Array) -> Affine:
        rows = np.flatnonzero(mask)
        self.width += len(rows)
        return _build_scatter(rows, len(mask), scale[rows], self.width - len(rows))


def _compute_interval(value: Affine, lower: Array, upper: Array) -> tuple[Array, Array]:
    center = value((lower + upper) / 2)
    radius = value.absolute_matrix @ ((upper - lower) / 2)[: value.width]
    return center - radius, center + radius


def _build_scatter(rows: np.ndarray, count: int, factors: np.ndarray, first_variable: int = 0) -> Affine:
    """Return `count` values that are `factors` times consecutive variables at `rows`, and 0 elsewhere."""
    nonzero = np.flatnonzero(factors)
    entries = factors[nonzero].astype(float), (rows[nonzero], first_variable + nonzero)
    return Affine(sparse.csr_array(entries, shape=(count, first_variable + len(rows))), np.zeros(count))
