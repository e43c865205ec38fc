"""Error and CPU time of the robust estimators: python -m benchmarks.robust_statistics PART...

Errors are divided by the error of the classical estimator on the clean rows alone.
"""

import argparse
import time
import warnings
from collections import defaultdict
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from sklearn.covariance import MinCovDet
from sklearn.linear_model import HuberRegressor, RANSACRegressor, TheilSenRegressor
from torch import Tensor

from benchmarks.tables import format_row, format_table
from lightning_adv.stats import (
    coordinate_median,
    heavy_tailed_mean,
    list_decodable_mean,
    robust_covariance,
    robust_mean,
    robust_regression,
)

TRUE_MEAN = 100.0
SCALE = 7.0
CONTAMINATION = 0.1


def get_diagonal(rows: Tensor) -> Tensor:
    """Return a unit vector along the main diagonal for each row."""
    return torch.ones_like(rows) / rows.shape[1] ** 0.5


# Functions from standard normal rows to outliers. Distances are in standard deviations.
MEAN_OUTLIERS: dict[str, Callable[[Tensor], Tensor]] = {
    "cluster at 2 sqrt(d)": lambda rows: rows + 2,
    "cluster at 6": lambda rows: rows + 6 * get_diagonal(rows),
    "one point at sqrt(d) + 2": lambda rows: (rows.shape[1] ** 0.5 + 2) * get_diagonal(rows),
    "five clusters at 10": lambda rows: rows + 10 * torch.eye(rows.shape[1])[torch.arange(len(rows)) % 5],
    "ray from 6 to 600": lambda rows: rows + 6 * torch.logspace(0, 2, len(rows))[:, None] * get_diagonal(rows),
    "wide cloud": lambda rows: 5 * rows + 1,
    "close: one point at 3": lambda rows: 3 * get_diagonal(rows),
    "close: cluster at 3": lambda rows: rows + 3 * get_diagonal(rows),
    "close: one point at 2": lambda rows: 2 * get_diagonal(rows),
    "none": lambda rows: rows,
}
COVARIANCE_OUTLIERS = {name: change for name, change in MEAN_OUTLIERS.items() if "one point at 2" not in name} | {
    "two clusters at +-8": lambda rows: rows + 8 * rows[:, :1].sign() * get_diagonal(rows),
    "one point at the mean": torch.zeros_like,
    "close: one axis stretched by 5": lambda rows: torch.column_stack([5 * rows[:, 0], rows[:, 1:]]),
}
# Functions from clean (x, y) to outliers. The noise of y has standard deviation 1, and its signal 3.
REGRESSION_OUTLIERS: dict[str, Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]] = {
    "y shifted by 10": lambda x, y: (x, y + 10),
    "y from a wide cloud": lambda x, y: (x, 30 * torch.randn_like(y)),
    "y negated": lambda x, y: (x, -y),
    "leverage: x scaled by 10": lambda x, y: (10 * x, y),
    "leverage: cluster at 3 sqrt(d)": lambda x, y: (x + 3, y - 20),
    "leverage: cluster at 8": lambda x, y: (x + 8 * get_diagonal(x), y + 20),
    "leverage: one point at sqrt(d)": lambda x, y: (torch.ones_like(x), torch.full_like(y, 15)),
    "close: y shifted by 3": lambda x, y: (x, y + 3),
    "none": lambda x, y: (x, y),
}


def generate_rows(change: Callable[[Tensor], Tensor], row_count: int, feature_count: int, seed: int = 0) -> Tensor:
    """Return standard normal rows, of which the first `CONTAMINATION` are outliers."""
    torch.manual_seed(seed)
    rows = torch.randn(row_count, feature_count, dtype=torch.float64)
    outlier_count = round(CONTAMINATION * row_count)
    rows[:outlier_count] = change(rows[:outlier_count])
    return rows


def get_clean_rows(rows: Tensor) -> Tensor:
    return rows[round(CONTAMINATION * len(rows)) :]


def generate_mixing_matrix(feature_count: int) -> Tensor:
    """Return a matrix that gives standard normal rows correlated features, with a condition number of 10."""
    rotations = torch.linalg.qr(torch.randn(2, feature_count, feature_count, dtype=torch.float64)).Q
    return rotations[0] * torch.logspace(0, 1, feature_count) @ rotations[1]


def compute_covariance_error(covariance: Tensor | np.ndarray, mixing: Tensor) -> float:
    """Return the Frobenius distance from the identity after whitening by the true covariance."""
    inverse = mixing.inverse()
    return (inverse.T @ torch.as_tensor(covariance) @ inverse - torch.eye(len(mixing))).norm().item()


def generate_regression(name: str, row_count: int, feature_count: int, seed: int = 0) -> tuple[Tensor, Tensor, Tensor]:
    """Return x and y with outliers in the first rows, and the true coefficients followed by the intercept."""
    x = generate_rows(torch.clone, row_count, feature_count, seed)
    coefficients = 3 * torch.nn.functional.normalize(torch.randn_like(x[0]), dim=0)
    y = x @ coefficients + 2 + torch.randn_like(x[:, 0])
    outliers = slice(round(CONTAMINATION * row_count))
    x[outliers], y[outliers] = REGRESSION_OUTLIERS[name](x[outliers], y[outliers])
    return x, y, torch.cat([coefficients, x.new_tensor([2])])


def fit_least_squares(x: Tensor, y: Tensor) -> Tensor:
    return torch.linalg.lstsq(torch.column_stack([x, torch.ones_like(y)]), y).solution


def fit_robust_regression(x: Tensor, y: Tensor) -> Tensor:
    result = robust_regression(x, y, CONTAMINATION)
    return torch.cat([result.coefficients, result.intercept[None]])


def fit_sklearn(estimator: Callable, x: Tensor, y: Tensor) -> Tensor:
    model = estimator().fit(x.numpy(), y.numpy())
    model = getattr(model, "estimator_", model)
    return torch.tensor([*model.coef_, model.intercept_])


def measure_cpu_time[T](function: Callable[..., T], *args: object) -> tuple[T, float]:
    start = time.process_time()
    result = function(*args)
    return result, time.process_time() - start


def get_row_count(feature_count: int) -> int:
    return max(2000, 20 * feature_count)


def benchmark_mean(args: argparse.Namespace) -> None:
    print("robust_mean / coordinate median / sample mean")
    print(format_table(["Outliers", *(f"d = {count}" for count in args.dimensions)]))
    for name, change in MEAN_OUTLIERS.items():
        cells = []
        for feature_count in args.dimensions:
            x = TRUE_MEAN + SCALE * generate_rows(change, 5000, feature_count, args.seed)
            estimates = [robust_mean(x).mean, coordinate_median(x), x.mean(0), get_clean_rows(x).mean(0)]
            errors = (torch.stack(estimates) - TRUE_MEAN).norm(dim=1)
            cells.append("**{:.2f}** / {:.1f} / {:.1f}".format(*errors[:3] / errors[3]))
        print(format_row([name, *cells]), flush=True)


def benchmark_heavy_tails(args: argparse.Namespace) -> None:
    rng = np.random.default_rng(args.seed)
    distributions = {
        "exponential, d = 1": (partial(rng.exponential, size=(2000, 1)), 1),
        "log-normal, d = 1": (partial(rng.lognormal, size=(2000, 1)), np.exp(0.5)),
        "Pareto with index 2.1, d = 10": (partial(rng.pareto, 2.1, (2000, 10)), 1 / 1.1),
        "Student's t with 2.1 degrees, d = 10": (partial(rng.standard_t, 2.1, (2000, 10)), 0),
    }
    print("Absolute L2 error in 200 samples of 2,000 rows: median / 99th percentile")
    print(format_table(["Distribution", "`heavy_tailed_mean`", "`robust_mean`", "Sample mean"]))
    for name, (draw, mean) in distributions.items():
        samples = [draw() for _ in range(200)]
        estimates = np.array([[heavy_tailed_mean(x).mean, robust_mean(x).mean, x.mean(0)] for x in samples])
        quantiles = np.quantile(np.linalg.norm(estimates - mean, axis=2), [0.5, 0.99], axis=0)
        print(format_row([name, *(f"{median:.3f} / {tail:.3f}" for median, tail in quantiles.T)]), flush=True)


def benchmark_regression(args: argparse.Namespace) -> None:
    for feature_count in args.dimensions:
        estimators = {"`robust_regression`": fit_robust_regression}
        estimators["Huber"] = partial(fit_sklearn, HuberRegressor)
        estimators["RANSAC"] = partial(fit_sklearn, partial(RANSACRegressor, random_state=0))
        if feature_count <= args.max_peer_dimension:
            estimators["Theil-Sen"] = partial(fit_sklearn, partial(TheilSenRegressor, random_state=0))
        print(f"\nd = {feature_count}", format_table(["Outliers", *estimators]), sep="\n")
        seconds = defaultdict(list)
        for name in REGRESSION_OUTLIERS:
            x, y, truth = generate_regression(name, get_row_count(feature_count), feature_count, args.seed)
            clean_error = (fit_least_squares(get_clean_rows(x), get_clean_rows(y)) - truth).norm()
            cells = []
            for label, fit in estimators.items():
                solution, elapsed = measure_cpu_time(fit, x, y)
                seconds[label].append(elapsed)
                cells.append(f"{(solution - truth).norm() / clean_error:.2f}")
            print(format_row([name, *cells]), flush=True)
        print(format_row(["Mean CPU time, s", *(f"{np.mean(values):.3f}" for values in seconds.values())]))


def benchmark_covariance(args: argparse.Namespace) -> None:
    for feature_count in args.dimensions:
        estimators = {"`robust_covariance`": lambda x: robust_covariance(x, CONTAMINATION).covariance}
        if feature_count <= args.max_peer_dimension:
            estimators["MinCovDet"] = lambda x: MinCovDet(random_state=0).fit(x.numpy()).covariance_
        print(f"\nd = {feature_count}", format_table(["Outliers", *estimators]), sep="\n")
        seconds = defaultdict(list)
        for name, change in COVARIANCE_OUTLIERS.items():
            rows = generate_rows(change, get_row_count(feature_count), feature_count, args.seed)
            mixing = generate_mixing_matrix(feature_count)
            x = TRUE_MEAN + rows @ mixing
            clean_error = compute_covariance_error(get_clean_rows(x).T.cov(), mixing)
            cells = []
            for label, estimate in estimators.items():
                covariance, elapsed = measure_cpu_time(estimate, x)
                seconds[label].append(elapsed)
                cells.append(f"{compute_covariance_error(covariance, mixing) / clean_error:.2f}")
            print(format_row([name, *cells]), flush=True)
        print(format_row(["Mean CPU time, s", *(f"{np.mean(values):.3f}" for values in seconds.values())]))


def draw_clusters(rows: Tensor, cluster_count: int, distance: float) -> Tensor:
    """Return for each row one of `cluster_count` random centers at `distance` from the origin."""
    centers = distance * torch.nn.functional.normalize(torch.randn_like(rows[:cluster_count]))
    return centers[torch.arange(len(rows)) % cluster_count]


LIST_OUTLIERS: dict[str, Callable[[Tensor], Tensor]] = {
    "4 copies of the inliers at 8": lambda rows: rows + draw_clusters(rows, 4, 8),
    "8 tight clusters at 6": lambda rows: 0.1 * rows + draw_clusters(rows, 8, 6),
    "40 clusters at 100": lambda rows: rows + draw_clusters(rows, 40, 100),
    "clusters at 8 and at 10,000": lambda rows: (
        rows + torch.where(rows[:, :1] > 0, draw_clusters(rows, 2, 8), draw_clusters(rows, 30, 1e4))
    ),
    "wide cloud": lambda rows: 5 * rows + 1,
}


def generate_minority(name: str, row_count: int, feature_count: int, seed: int = 0) -> Tensor:
    """Return rows of which only the first fifth are standard normal."""
    rows = generate_rows(torch.clone, row_count, feature_count, seed)
    rows[row_count // 5 :] = LIST_OUTLIERS[name](rows[row_count // 5 :])
    return rows


def benchmark_list_decoding(args: argparse.Namespace) -> None:
    print("Error of the best candidate (number of candidates)")
    print(format_table(["Outliers, 80% of the rows", *(f"d = {count}" for count in args.dimensions)]))
    for name in LIST_OUTLIERS:
        cells = []
        for feature_count in args.dimensions:
            x = generate_minority(name, 3000, feature_count, args.seed)
            candidates = list_decodable_mean(x + TRUE_MEAN, 0.2).candidates - TRUE_MEAN
            cells.append(f"{candidates.norm(dim=1).min() / x[:600].mean(0).norm():.2f} ({len(candidates)})")
        print(format_row([name, *cells]), flush=True)


def benchmark_scaling(args: argparse.Namespace) -> None:
    print(format_table(["Rows", "`robust_mean`", "`robust_regression`", "`robust_covariance`"]))
    for row_count in (10_000, 40_000, 160_000):
        x, y, _ = generate_regression("leverage: cluster at 8", row_count, 30, args.seed)
        calls = (robust_mean, x), (robust_regression, x, y), (robust_covariance, x)
        print(format_row([f"{row_count:,}", *(f"{measure_cpu_time(*call)[1]:.2f} s" for call in calls)]), flush=True)


def main() -> None:
    parts = {
        "mean": benchmark_mean,
        "heavy-tails": benchmark_heavy_tails,
        "regression": benchmark_regression,
        "covariance": benchmark_covariance,
        "list-decoding": benchmark_list_decoding,
        "scaling": benchmark_scaling,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--dimensions", type=int, nargs="+", default=[10, 100, 300])
    parser.add_argument("--max-peer-dimension", type=int, default=10, help="for Theil-Sen and MinCovDet")
    parser.add_argument("--seed", type=int, default=1, help="seed 0 was used for development")
    args = parser.parse_args()
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", module="sklearn")
    for part in args.parts:
        parts[part](args)


if __name__ == "__main__":
    main()
