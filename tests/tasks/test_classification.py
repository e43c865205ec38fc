import pytest
import torch
from torch.distributions import Bernoulli, Categorical, kl_divergence
from torch.nn import functional as F

from lightning_adv.tasks import Multiclass, Multilabel


def test_divergence_matches_torch_and_stays_finite():
    p, q = torch.randn(2, 5, 4)
    expected = kl_divergence(Categorical(logits=p), Categorical(logits=q))
    torch.testing.assert_close(Multiclass().divergence(q, p), expected)
    expected = kl_divergence(Bernoulli(logits=p), Bernoulli(logits=q)).sum(1)
    torch.testing.assert_close(Multilabel().divergence(q, p), expected)
    assert all(task.divergence(q * 1e4, p * 1e4).isfinite().all() for task in (Multiclass(), Multilabel()))


@pytest.mark.parametrize("label_smoothing", [0.0, 0.2])
def test_mean_loss_excludes_ignored_examples(label_smoothing):
    logits = torch.randn(6, 3)
    y = torch.tensor([0, 255, 2, 1, 255, 1])
    labels = Multiclass().validate_labels(y.byte(), logits, ignore_index=255)
    expected = F.cross_entropy(logits, y, ignore_index=255, label_smoothing=label_smoothing)
    torch.testing.assert_close(Multiclass().mean_loss(logits, labels, label_smoothing), expected)


@pytest.mark.parametrize("objective", ["ce", "margin", "dlr"])
@pytest.mark.parametrize(
    ("task", "y"), [(Multiclass(), [1, -100]), (Multilabel(), [[1.0, 0.0, 1.0], [-100.0] * 3])], ids=str
)
def test_ignored_example_has_no_gradient_and_no_success(task, y, objective):
    logits = torch.tensor([[1.0, 0.5, -1.0], [-1.0, 0.5, 1.0]], requires_grad=True)
    y = torch.tensor(y)
    task.get_objective(objective)(logits, y).sum().backward()
    assert logits.grad.any(1).tolist() == [True, False]
    assert task.is_success(logits, y).tolist() == [True, False]
    assert (task.success_margin(logits, y) > 0).tolist() == [True, False]
    assert task.compute_statistics(logits, y)["count"].tolist() == [1, 0]


def test_multilabel_ignores_single_entries():
    logits = torch.randn(8, 3)
    y = torch.randint(2, (8, 3))
    labels = Multilabel().validate_labels(y.index_fill(1, torch.tensor(2), -1), logits, ignore_index=-1)
    for method in (Multilabel().loss, Multilabel().unsaturated_loss, Multilabel().margin, Multilabel().is_correct):
        torch.testing.assert_close(method(logits, labels), method(logits[:, :2], y[:, :2].float()))


@pytest.mark.parametrize("label", [3, -1, 0.5, torch.nan])
def test_invalid_label_is_named(label):
    with pytest.raises(ValueError, match=f"{label} is no class index in .0, num_classes=3"):
        Multiclass().validate_labels(torch.tensor([0, label]), torch.zeros(2, 3))
