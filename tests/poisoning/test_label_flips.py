import pytest
import torch

from lightning_adv.poisoning.label_flips import find_label_flips
from lightning_adv.poisoning.moments import compute_within_class_scatter

FLIP_COUNT = 100


def generate_classes():
    """Return features and labels of 10 classes of 1,000, of which only classes 0 and 1 overlap."""
    labels = torch.arange(10).repeat_interleave(1000)
    means = 8 * torch.eye(10, 20)
    means[1] = means[0] + 2.5 * torch.eye(20)[1]
    return means[labels] + torch.randn(len(labels), 20), labels


def find_flips(features, labels):
    """Append a last layer that has memorized `labels`, and search for flips."""
    features = torch.cat([features, torch.eye(10)[labels] + 0.05 * torch.randn(len(labels), 10)], 1)
    classes = {label: (labels == label).nonzero()[:, 0] for label in range(10)}
    layers = [("early", slice(0, 20)), ("last", slice(20, 30))]
    return find_label_flips(features, layers, classes, compute_within_class_scatter(features, classes), FLIP_COUNT)


def test_overlapping_clean_classes_have_no_suspects():
    flips, suspects = find_flips(*generate_classes())
    assert flips == []
    assert len(suspects) < 10


@pytest.mark.parametrize("directions", [[(0, 1)], [(0, 1), (1, 0)]])
def test_memorized_flips_between_overlapping_classes_are_detected(directions):
    features, labels = generate_classes()
    flipped = torch.cat([1000 * source + torch.arange(FLIP_COUNT) for source, _ in directions])
    labels[flipped] = 1 - labels[flipped]
    flips, suspects = find_flips(features, labels)
    assert sorted((flip.source, flip.label) for flip in flips) == directions
    assert flips[0].estimated_count == pytest.approx(FLIP_COUNT, rel=0.4)
    assert torch.isin(flipped, suspects).float().mean() > 0.8
    assert len(suspects) <= 0.05 * len(labels)


def test_isolated_flips_between_separated_classes_are_detected():
    features, labels = generate_classes()
    flipped = torch.arange(2000, 10_000, 400)
    labels[flipped] = (labels[flipped] + torch.randint(1, 10, flipped.shape)) % 10
    flips, suspects = find_flips(features, labels)
    assert flips == []
    assert torch.isin(flipped, suspects).float().mean() >= 0.9
