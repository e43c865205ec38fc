"""The audit of a training set for backdoors and flipped labels."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lightning_adv.adapters.forward import Forward
from lightning_adv.adapters.model import ModelAdapter
from lightning_adv.poisoning.features import FeatureExtractor
from lightning_adv.poisoning.label_flips import find_label_flips
from lightning_adv.poisoning.loading import ExampleSource
from lightning_adv.poisoning.moments import compute_within_class_scatter
from lightning_adv.poisoning.report import Audit
from lightning_adv.poisoning.signatures import find_signatures
from lightning_adv.stats.sample import validate_contamination
from lightning_adv.utils.batches import Key
from lightning_adv.utils.distributed import RankGroup

_MIN_CLASS_SIZE = 20
_TOO_FEW_ROWS = f"Too few rows: the audit requires at least two classes of {_MIN_CLASS_SIZE} examples each."


def audit(
    model: nn.Module,
    dataset: Any,
    contamination: float = 0.01,
    *,
    layer: str | Sequence[str] | None = None,
    forward: Forward | None = None,
    input_key: Key | None = None,
    label_key: Key | None = None,
    prepare: Callable[[Any], Any] | None = None,
    progress: bool | None = None,
) -> Audit:
    """Find the examples of `dataset` that carry a backdoor trigger or a flipped label.

    It makes one forward pass and stores at most 256 values per layer and example. It modifies neither model nor data.

    Args:
        model: A classifier that was trained on `dataset`.
        dataset: A labeled map-style dataset, preferably without random augmentation, `(x, y)`, or a DataLoader, whose
            order is ignored.
        contamination: The largest expected fraction of poisons in the whole dataset. A larger backdoor is still
            reported, but needs a larger separation. At most 4.5 times this fraction become `label_suspects`.
        layer: The dotted names of the submodules to read, from first to last. By default four hidden layers.
        forward: The method, submodule or function that returns the logits, if calling `model` on the input does not.
        input_key: The index or key of the input in a batch, if it is not first or under a common key.
        label_key: The same for the label.
        prepare: Is applied to each batch. By default the batch is moved to the model's device.
        progress: Whether to show a progress bar. By default only on a terminal.
    """
    validate_contamination(contamination)
    adapter = ModelAdapter(model, forward, input_key, label_key, check_gradient=False)
    extractor = FeatureExtractor(adapter, ExampleSource.from_data(dataset), layer, prepare)
    return run_audit(extractor, contamination, RankGroup(), progress)


def validate_example_count(source: ExampleSource, ranks: RankGroup) -> None:
    """Raise if `source` is too small for two classes, or for one example per rank."""
    if len(source.indices) < max(2 * _MIN_CLASS_SIZE, ranks.size):
        raise ValueError(f"{_TOO_FEW_ROWS} The data has {len(source.indices)} examples for {ranks.size} rank(s).")


def run_audit(extractor: FeatureExtractor, contamination: float, ranks: RankGroup, progress: bool | None) -> Audit:
    """Run `audit` on all `ranks` together. They divide the examples for the pass, and the classes for the search."""
    source = extractor.source
    validate_example_count(source, ranks)
    features = extractor.extract_all(ranks, progress)
    finite = features.values.sum(1).isfinite()
    # Negative labels mark ignored examples.
    labels = features.labels[features.labels >= 0].unique().tolist()
    classes = {label: (finite & (features.labels == label)).nonzero()[:, 0] for label in labels}
    classes = {label: rows for label, rows in classes.items() if len(rows) >= _MIN_CLASS_SIZE}
    if len(classes) < 2:
        raise ValueError(f"{_TOO_FEW_ROWS} {len(classes)} of the {len(labels)} classes have enough finite examples.")

    with torch.autocast("cpu", enabled=False):
        scatter = compute_within_class_scatter(features.values, classes)
        arguments = features.values, features.layers, classes, scatter, contamination * len(finite)
        local_results = find_signatures(*arguments, list(classes)[ranks.rank :: ranks.size])
        # Every rank computes the flips, so that none waits for long, and all use the result of rank 0.
        label_flips, label_suspects = ranks.gather(find_label_flips(*arguments))[0]
    results = dict(sorted(item for part in ranks.gather(local_results) for item in part.items()))

    scores = features.values.new_zeros(len(finite)).masked_fill(~finite, torch.inf)
    is_suspect = ~finite
    for label, (signature, class_scores) in results.items():
        scores[classes[label]] = class_scores
        is_suspect[classes[label][class_scores.topk(signature.suspect_count).indices]] = True
    ranking = scores.argsort(descending=True, stable=True)

    def scatter_to_dataset(values: Tensor, fill_value: float) -> Tensor:
        return values.new_full([len(source.dataset)], fill_value).index_copy(0, source.indices, values)

    return Audit(
        scores=scatter_to_dataset(scores, torch.nan),
        labels=scatter_to_dataset(features.labels, -1),
        suspects=source.indices[ranking[is_suspect[ranking]]],
        signatures={label: signature for label, (signature, _) in results.items()},
        unchecked_classes=[label for label in labels if label not in classes],
        layers=[name for name, _ in features.layers],
        examples=source,
        input_key=extractor.adapter.input_key,
        label_suspects=source.indices[label_suspects],
        label_flips=label_flips,
    )
