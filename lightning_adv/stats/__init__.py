"""Estimators that tolerate a fraction of arbitrary outliers, and the multiplicative weights behind their filter."""

from lightning_adv.stats.covariance import RobustCovariance, robust_covariance
from lightning_adv.stats.list_decoding import ListDecodedMean, list_decodable_mean
from lightning_adv.stats.mean import RobustMean, heavy_tailed_mean, robust_mean
from lightning_adv.stats.medians import coordinate_median, median
from lightning_adv.stats.multiplicative_weights import MultiplicativeWeights
from lightning_adv.stats.regression import RobustRegression, robust_regression
from lightning_adv.stats.spectrum import que_scores
from lightning_adv.stats.tukey import approximate_tukey_median, tukey_median

__all__ = [
    "ListDecodedMean",
    "MultiplicativeWeights",
    "RobustCovariance",
    "RobustMean",
    "RobustRegression",
    "approximate_tukey_median",
    "coordinate_median",
    "heavy_tailed_mean",
    "list_decodable_mean",
    "median",
    "que_scores",
    "robust_covariance",
    "robust_mean",
    "robust_regression",
    "tukey_median",
]
