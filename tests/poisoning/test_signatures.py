import torch

from lightning_adv.poisoning.moments import compute_within_class_scatter
from lightning_adv.poisoning.signatures import find_signatures


def search_first_class(features, max_poisons):
    """Return the signature and the suspects of the class in the first half of `features`."""
    classes = dict(enumerate(torch.arange(len(features)).view(2, -1)))
    scatter = compute_within_class_scatter(features, classes)
    signature, scores = find_signatures(features, [("all", slice(0, 40))], classes, scatter, max_poisons, [0])[0]
    return signature, scores.topk(signature.suspect_count).indices


def test_second_kind_of_poison_is_detected_with_first():
    features = torch.randn(4000, 40)
    features[:120, 0] += 30
    features[120:150, :2] += torch.tensor([4, 12])
    _, suspects = search_first_class(features, max_poisons=150)
    assert (suspects < 150).sum() == 150


def test_poisons_are_detected_behind_larger_natural_subgroup():
    features = torch.randn(4000, 40)
    features[:2000, :10] *= 8
    features[1200:2000, :10] += 13
    assert not search_first_class(features, max_poisons=100)[0].poisoned
    features[:100, 20] += 10
    signature, suspects = search_first_class(features, max_poisons=100)
    assert signature.size == 100
    assert (suspects < 100).sum() == 100
