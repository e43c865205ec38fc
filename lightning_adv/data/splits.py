"""Holding out validation and test images, and recording the choice in checkpoints."""

import hashlib
import unicodedata
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from lightning_adv.data.sources import FileSample, ImageSource, Sample
from lightning_adv.utils.image_files import get_extension

# Lightning stores a data module's state under its class name.
_CHECKPOINT_KEY = "ImageData"
_STATE_0_3 = {"release": "0.3"}
_EXTENSIONS_0_3 = (".jpg", ".jpeg", ".png", ".ppm", ".bmp", ".pgm", ".tif", ".tiff", ".webp")
_HASH_RANGE = 2**56


@dataclass(frozen=True)
class SplitRule:
    """Assigns training images to the held-out splits. A checkpoint stores its fields.

    Attributes:
        name: The data set's name in `ImageData`.
        classes: The class names in index order.
        fractions: The fraction of the training images that each of `"test"` and `"val"` receives.
        path_hashes: For a run that began in release 0.3 or earlier, the path hashes of each held-out split.
    """

    name: str
    classes: list[str]
    fractions: dict[str, float]
    path_hashes: dict[str, list[int]] | None = None

    def apply(self, source: ImageSource) -> dict[str, Sequence[Sample]]:
        """Return the samples of `"train"`, `"val"` and `"test"`. A split that `source` defines is kept."""
        known_classes = set(self.classes)
        splits: dict[str, Any] = {
            split: [sample for sample in samples if sample.class_name in known_classes]
            for split, samples in source.splits.items()
        }
        train = splits.get("train", [])
        selection = self._select_by_path(train) if self.name == "folder" else _select_by_permutation(len(train), self)
        held_out = {index for indices in selection.values() for index in indices}
        splits["train"] = [sample for index, sample in enumerate(train) if index not in held_out]
        return {split: [train[index] for index in indices] for split, indices in selection.items()} | splits

    def _select_by_path(self, samples: Sequence[FileSample]) -> dict[str, list[int]]:
        hashes = [_hash_path(sample) for sample in samples]
        # The two splits take opposite ends of the range, so no change of a fraction moves an image between them.
        members: dict[str, Any] = {
            "test": range(round(self.fractions["test"] * _HASH_RANGE)),
            "val": range(_HASH_RANGE - round(self.fractions["val"] * _HASH_RANGE), _HASH_RANGE),
        }
        if self.path_hashes is not None:
            members = {split: set(values) for split, values in self.path_hashes.items()}
        # Hash order mixes the classes, so that the first batches are a random sample.
        order = sorted(range(len(samples)), key=hashes.__getitem__)
        return {split: [index for index in order if hashes[index] in members[split]] for split in members}


def build_split_rule(name: str, source: ImageSource, held_out: float, state: dict[str, Any]) -> SplitRule:
    """Return the rule that the checkpoint `state` recorded for this data set, or else the one for `held_out`."""
    fractions = {split: 0.0 if split in source.splits else held_out for split in ("test", "val")}
    rule = SplitRule(name, source.classes, fractions)
    if state == _STATE_0_3:
        return _migrate_0_3_rule(rule, source) if name == "folder" else rule
    if state.get("name") != name:
        return rule
    recorded = SplitRule(**state)
    added_classes = sorted(set(source.classes) - set(recorded.classes))
    if added_classes and not set(recorded.classes) <= set(source.classes):
        return rule  # Classes were both added and removed: this is another data set.
    if any(fractions[split] != recorded.fractions[split] for split in fractions if split not in source.splits):
        warnings.warn(
            f"held_out={held_out} is ignored: the checkpoint was trained with the held-out fractions "
            f"{recorded.fractions}, and other fractions would evaluate on training images.",
            stacklevel=2,
        )
    if recorded.path_hashes is None:
        return replace(recorded, classes=recorded.classes + added_classes)
    _warn_of_excluded_classes(added_classes)
    return recorded


def read_split_state(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Return the split state of a Lightning checkpoint. It is empty if `ImageData` did not supply the data."""
    return checkpoint.get(_CHECKPOINT_KEY, _STATE_0_3)


def write_split_state(checkpoint: dict[str, Any], state: dict[str, Any]) -> None:
    """Store `state` unless `ImageData` has stored its own. Even an empty state marks a release later than 0.3."""
    checkpoint[_CHECKPOINT_KEY] = checkpoint.get(_CHECKPOINT_KEY) or state


def _hash_path(sample: FileSample) -> int:
    # macOS and Linux can list one name in different Unicode normal forms.
    path = unicodedata.normalize("NFC", sample.relative_path)
    return int.from_bytes(hashlib.sha256(path.encode(errors="surrogateescape")).digest()) % _HASH_RANGE


def _select_by_permutation(count: int, rule: SplitRule) -> dict[str, list[int]]:
    """Return indices per held-out split. They depend on `count`, so this suits only data that never changes."""
    order = torch.randperm(count, generator=torch.Generator().manual_seed(0)).tolist()
    test_count = round(rule.fractions["test"] * count)
    val_count = round(rule.fractions["val"] * count)
    return {"test": order[:test_count], "val": order[test_count : test_count + val_count]}


def _migrate_0_3_rule(rule: SplitRule, source: ImageSource) -> SplitRule:
    """Reproduce release 0.3, which read fewer formats and split by permutation, and pin its held-out files."""
    train: Sequence[Any] = source.splits.get("train", [])
    samples = [sample for sample in train if get_extension(sample.relative_path) in _EXTENSIONS_0_3]
    if not samples:
        return rule
    if any(rule.fractions.values()):
        warnings.warn(
            "The checkpoint records no data split, so the split of lightning-adv 0.3 is used. It equals the one of "
            "training only if held_out and the files in the directory are unchanged.",
            stacklevel=2,
        )
    classes = sorted({sample.class_name for sample in samples})
    _warn_of_excluded_classes(sorted(set(source.classes) - set(classes)))
    selection = _select_by_permutation(len(samples), rule)
    path_hashes = {split: [_hash_path(samples[index]) for index in indices] for split, indices in selection.items()}
    return replace(rule, classes=classes, path_hashes=path_hashes)


def _warn_of_excluded_classes(classes: list[str]) -> None:
    if classes:
        warnings.warn(f"The classes {classes} are excluded: the checkpoint was trained without them.", stacklevel=3)
