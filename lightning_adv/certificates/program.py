"""The mixed-integer program of Tjeng et al. (2019), with one binary variable for each unstable ReLU."""

import time

import numpy as np
from scipy.optimize import Bounds, LinearConstraint, milp

from lightning_adv.certificates.bounds import ReducedNetwork
from lightning_adv.certificates.network import Affine, Array

_TIME_LIMIT_STATUS = 1
# SciPy gives an infeasible program and a model error the same status, and only the message has that of HiGHS.
_INFEASIBLE_MESSAGE = "(HiGHS Status 8:"
# For rows whose absolute coefficients sum to 1. HiGHS discards coefficients below 1e-9, and its feasibility tolerance
# is 1e-6.
_MIN_COEFFICIENT = 1e-8
_SLACK = 1e-6


def find_candidate(
    network: ReducedNetwork, margin: Affine, threshold: float, deadline: float, maximize: bool
) -> Array | None:
    """Return an input at which the scalar `margin` may reach `threshold`, or `None` if there provably is none.

    The program is a relaxation, so the model has to confirm a candidate. It is the first feasible point or, with
    `maximize`, that of the largest margin. Raises `TimeoutError` at `deadline`.
    """
    non_negative = [margin - threshold]
    width = network.width
    for pre_activation, lower, upper, first_variable in network.unstable_layers:
        output = Affine.from_variables(len(pre_activation), first_variable)
        is_active = Affine.from_variables(len(pre_activation), width)
        excess = output * upper - pre_activation
        non_negative += [excess, (is_active - 1.0) * lower - excess, is_active - output]
        width += len(pre_activation)
    if width == 0:
        return network.inputs.offset if margin.offset[0] >= threshold else None
    rows = _relax_constraints(Affine.stack(non_negative))
    if (seconds := deadline - time.monotonic()) <= 0:
        raise TimeoutError
    objective = margin.pad_matrix(width).toarray()[0]
    result = milp(
        -objective / (np.abs(objective).max() or 1),
        integrality=np.arange(width) >= network.width,
        bounds=Bounds(0, 1),
        constraints=LinearConstraint(rows.pad_matrix(width), lb=-rows.offset),
        options={"time_limit": seconds, "mip_rel_gap": 0 if maximize else 1e9},
    )
    if _INFEASIBLE_MESSAGE in result.message:
        return None
    if result.status == _TIME_LIMIT_STATUS and (maximize or result.x is None):
        raise TimeoutError
    if result.x is None:
        raise RuntimeError(f"HiGHS could not solve the verifier's program: {result.message}")
    return network.inputs(result.x)


def _relax_constraints(rows: Affine) -> Affine:
    """Return well-scaled rows that exceed the solver's tolerance wherever `rows >= 0` for variables in [0, 1]."""
    norms = rows.absolute_matrix.sum(1)
    if not (np.isfinite(norms).all() and np.isfinite(rows.offset).all()):
        raise ValueError("The bounds on the model's activations overflow float64, so it cannot be verified.")
    rows = rows * (1 / np.where(norms > 0, norms, np.abs(rows.offset) + 1e-300))
    # Each small term is replaced by its maximum, since discarding it could make a feasible program infeasible.
    large_terms = rows.matrix.multiply(rows.absolute_matrix >= _MIN_COEFFICIENT).tocsr()
    offset = rows.offset + (rows.matrix - large_terms).maximum(0).sum(1) + _SLACK
    return Affine(large_terms, offset.clip(-2, 2))
