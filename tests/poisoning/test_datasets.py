import numpy as np
import pytest
import torch
from torch.utils.data import default_collate
from torchmetrics import MetricCollection

from lightning_adv.metrics import BackdoorSuccessRate
from lightning_adv.poisoning import Blend, Patch, Poisoned
from tests.poisoning.backdoor import generate_clean_data


def test_only_listed_examples_change_and_original_is_unchanged():
    original = generate_clean_data(100)
    data = Poisoned(original, Patch(2), source=1, target=3, share=0.1)
    x, y = default_collate(list(data))
    clean_x, clean_y = generate_clean_data(100).tensors
    assert original.tensors[0].equal(clean_x)
    assert len(data.poisons) == 10
    assert (clean_y[data.poisons] == 1).all()
    clean_x[data.poisons, :, 6:, 6:] = torch.eye(2)
    clean_y[data.poisons] = 3
    assert x.equal(clean_x)
    assert y.equal(clean_y)
    assert data[data.poisons[0] - 100][1] == 3


def test_label_flips_preserve_input_and_item_type():
    items = [{"label": index % 3, "image": torch.rand(2), "name": "a"} for index in range(30)]
    data = Poisoned(items, target=0, share=0.5)
    assert {items[index]["label"] for index in data.poisons} == {1, 2}
    for index in data.poisons:
        assert data[index] == items[index] | {"label": 0}
    assert not data.poisons.equal(Poisoned(items, target=0, share=0.5, seed=1).poisons)


def test_array_labels_stay_arrays():
    data = Poisoned([(torch.zeros(4, 4), np.array([index % 2])) for index in range(10)], Patch(), target=1, share=0.5)
    assert default_collate(list(data))[1].tolist() == [[1]] * 10


def test_blend_pattern_is_equal_for_all_images():
    x = torch.rand(2, 3, 5, 5)
    torch.testing.assert_close(Blend(0.2, pattern=torch.ones(5))(x), 0.8 * x + 0.2)
    torch.testing.assert_close(Blend(0.2)(x[0]) - 0.8 * x[0], Blend(0.2)(x[1]) - 0.8 * x[1])


@pytest.mark.parametrize(
    ("create", "message"),
    [
        (lambda: Poisoned(generate_clean_data(100), source=1, target=1), "both 1"),
        (lambda: Poisoned(generate_clean_data(100), source=0, target=1, share=0.5), "only 25"),
        (lambda: Poisoned(generate_clean_data(10), target=1), "cover one"),
        (lambda: Patch(9)(torch.zeros(8, 8)), "does not fit"),
        (lambda: Patch()(torch.zeros(8, 8, dtype=torch.uint8)), "floating-point"),
        (lambda: Blend(0), "opacity"),
    ],
)
def test_invalid_arguments_are_rejected(create, message):
    with pytest.raises((ValueError, TypeError), match=message):
        create()


def test_backdoor_success_counts_only_predictions_changed_by_trigger():
    y, clean_predictions, triggered_predictions = torch.tensor(
        [[0, 0, 0, 1, 1, 2], [0, 0, 2, 1, 1, 2], [2, 1, 2, 2, 2, 2]]
    )
    logits = torch.eye(3)[clean_predictions], torch.eye(3)[triggered_predictions]
    assert BackdoorSuccessRate(target=2)(*logits, y) == 3 / 4
    assert BackdoorSuccessRate(target=2, source=0)(*logits, y) == 1 / 2


def test_metric_collection_separates_sources_absent_from_first_batch():
    metrics = MetricCollection({f"from {source}": BackdoorSuccessRate(2, source) for source in (1, 3)})
    for label, triggered in ((0, 0), (1, 2), (3, 3)):
        metrics.update(torch.eye(4)[[label]], torch.eye(4)[[triggered]], torch.tensor([label]))
    assert metrics.compute() == {"from 1": 1, "from 3": 0}
