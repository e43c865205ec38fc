import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize

from lightning_adv import APGD, L1, L2, PGD, Linf

NORMS = [Linf, L2, L1]
MEAN = (0.4, 0.6)
STD = (0.2, 0.5)


def normalize(x):
    return (x - torch.tensor(MEAN, dtype=x.dtype).view(2, 1)) / torch.tensor(STD, dtype=x.dtype).view(2, 1)


def project_with_solver(x, target, eps, order):
    """Solve for the positive and negative parts of the perturbation, in which all three constraints are smooth."""

    def get_delta(parts):
        return parts[: len(x)] - parts[len(x) :]

    constraints = {
        1: lambda parts: eps - parts.sum(),
        2: lambda parts: eps**2 - (get_delta(parts) ** 2).sum(),
        math.inf: lambda parts: eps - parts,
    }
    result = minimize(
        lambda parts: ((x + get_delta(parts) - target) ** 2).sum(),
        np.zeros(2 * len(x)),
        bounds=[(0, limit) for limit in (*(1 - x), *x)],
        constraints={"type": "ineq", "fun": constraints[order]},
        method="SLSQP",
        options={"ftol": 1e-13, "maxiter": 500},
    )
    return x + get_delta(result.x)


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("eps", [0.1, 0.9, 5])
def test_projection_matches_constrained_solver(norm, eps):
    x = torch.rand(6, 2, 3, dtype=torch.float64).mul(1.4).sub(0.2).clamp(0, 1)
    target = x + torch.randn_like(x)
    rows = zip(x.flatten(1).numpy(), target.flatten(1).numpy(), strict=True)
    expected = torch.tensor(np.array([project_with_solver(*row, eps, norm.order) for row in rows])).view_as(x)
    torch.testing.assert_close(norm(eps).around(x).project(target), expected, rtol=0, atol=2e-5)
    projected = norm(eps, mean=MEAN, std=STD).around(normalize(x)).project(normalize(target))
    torch.testing.assert_close(projected, normalize(expected), rtol=0, atol=1e-4)


@pytest.mark.parametrize("eps", [0, 0.01, 2, 9, 100])
@pytest.mark.parametrize("high", [1, math.inf])
def test_l2_projection_without_host_reads_matches_newton(eps, high, monkeypatch):
    x = torch.rand(8, 300).mul(1.4).sub(0.2).clamp(0, 1)
    target = x + torch.randn_like(x) * (torch.rand_like(x) < 0.8)
    target[0] = x[0]
    region = L2(eps, bounds=(0, high)).around(x)
    expected = region.project(target)
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)
    projected = region.project(target)
    torch.testing.assert_close(projected, expected)
    assert (projected - x).double().norm(dim=1).max() <= eps * (1 + 1e-6)


@given(
    norm=st.sampled_from(NORMS),
    eps=st.sampled_from([0, 1e-4, 1 / 255, 0.3, 12]),
    high=st.sampled_from([1, 1e6]),
    is_bounded=st.booleans(),
    shape=st.sampled_from([(5,), (1, 1), (3, 700), (2, 3, 4, 5, 2)]),
    dtype=st.sampled_from([torch.float32, torch.float64, torch.bfloat16]),
    seed=st.integers(0, 99),
)
def test_points_stay_allowed_after_rounding(norm, eps, high, is_bounded, shape, dtype, seed):
    generator = torch.Generator().manual_seed(seed)
    x = (torch.rand(shape, generator=generator) * high * 0.99).to(dtype)
    region = norm(eps, (0, high) if is_bounded else None).around(x)
    outside = region.center + 3 * torch.randn(shape, generator=generator)
    for point in map(region.as_input, (region.sample(generator), region.project(outside))):
        assert point.dtype == dtype
        assert (point.double() - x.double()).reshape(len(x), -1).norm(norm.order, dim=1).max() <= eps * (1 + 1e-6)
        assert not is_bounded or 0 <= point.min() <= point.max() <= high


@pytest.mark.parametrize("norm", NORMS)
def test_projection_keeps_interior_point(norm):
    region = norm(0.5).around(torch.rand(4, 9))
    point = region.sample(torch.Generator().manual_seed(0))
    torch.testing.assert_close(region.project(point), point)


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("magnitude", [1e-30, 1, 1e30])
def test_direction_has_unit_norm_at_any_gradient_magnitude(norm, magnitude):
    gradient = torch.randn(3, 8) * magnitude
    gradient[0, 0] = math.nan
    gradient[1] = 0
    direction = norm(0.5).around(torch.rand(3, 8)).direction(gradient)
    assert direction.norm(norm.order, dim=1).tolist() == pytest.approx([1, 0, 1])


@pytest.mark.parametrize("norm", NORMS)
def test_per_example_radii(norm):
    x = torch.zeros(3, 2, 3, 3)
    radii = torch.tensor([0, 0.5, 2])
    region = norm(radii, None).around(x)
    torch.testing.assert_close(region.project(x + 9).flatten(1).norm(norm.order, dim=1), radii)
    torch.testing.assert_close(region[1:].project(x[1:] + 9), region.project(x + 9)[1:])


def test_per_feature_radii_and_bounds():
    threat = Linf(np.array([0, 1, 5]), bounds=(0, [1, 10, math.inf]))
    assert threat.around(torch.tensor([[1, 9.5, 100]])).project(torch.full((1, 3), 999.0)).tolist() == [[1, 10, 105]]


def test_ambiguous_radii_require_per():
    x = torch.zeros(2, 2)
    with pytest.raises(ValueError, match="per='example' or per='feature'"):
        Linf([0, 1]).around(x)
    assert Linf([0, 1], per="example").around(x).project(x + 1).tolist() == [[0, 0], [1, 1]]
    assert Linf([0, 1], per="feature").around(x).project(x + 1).tolist() == [[0, 1], [0, 1]]


@pytest.mark.parametrize(("text", "value"), [("8/255", 8 / 255), (" 8 / 255", 8 / 255), ("1e-3", 1e-3), (".5/2", 0.25)])
def test_eps_accepts_strings(text, value):
    assert Linf(text) == Linf(value)


@pytest.mark.parametrize(
    ("threat", "dtype"),
    [
        (Linf(1e300), torch.float32),
        (Linf([0, 1e39, 0], None), torch.float32),
        (Linf(1e30, None, mean=0, std=1e-10), torch.float32),
        (Linf(1e5, None), torch.float16),
        (L1(3e38), torch.float32),
        (L2(1e20), torch.float32),
        (L2(1e300), torch.float64),
    ],
)
def test_overflowing_radius_names_eps_and_dtype(threat, dtype):
    with pytest.raises(ValueError, match=f"eps=.* overflows {dtype}"):
        threat.around(torch.rand(2, 3, dtype=dtype))


@pytest.mark.parametrize("attack", [PGD(steps=3), APGD(steps=3)], ids=["PGD", "APGD"])
@pytest.mark.parametrize("threat", [Linf(1e35, None), L2(1e17, None), L1(1e35, None)], ids=["Linf", "L2", "L1"])
def test_radius_below_overflow_limit_is_fully_used(threat, attack):
    point = attack.maximize(lambda x: x[:, 0], threat.around(torch.zeros(2, 3))).point
    assert point.double().norm(threat.order, dim=1).tolist() == pytest.approx([threat.eps] * 2, rel=1e-3)


@pytest.mark.parametrize(
    ("create", "message"),
    [
        (lambda: Linf(-0.1), "eps must be finite and at least 0, not -0.1"),
        (lambda: L2(math.nan), "finite"),
        (lambda: L1([1, math.nan]), "finite"),
        (lambda: Linf("0,03"), "a number or a fraction"),
        (lambda: Linf([[1, 2], [3]]), "rectangular"),
        (lambda: Linf([]), "non-empty"),
        (lambda: Linf(1, per="pixel"), "per must be"),
        (lambda: L2([1, 2, 3]).around(torch.zeros(2, 3)), "does not fit"),
        (lambda: L2([1, 2]).for_any_batch(), "every batch"),
    ],
)
def test_invalid_radius_raises(create, message):
    with pytest.raises(ValueError, match=message):
        create()
