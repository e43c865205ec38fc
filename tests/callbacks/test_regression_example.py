import pytest

from examples import regression


def test_adversarial_training_lowers_robust_error():
    standard, adversarial = regression.main()
    assert adversarial["test/clean_mse"] == pytest.approx(adversarial["test/loss"], rel=1e-4)
    assert adversarial["test/robust_mse"] < 0.9 * standard["test/robust_mse"]
    # The targets have unit variance, so predicting their mean gives an error of about 1.
    assert adversarial["test/clean_mse"] < 0.8
