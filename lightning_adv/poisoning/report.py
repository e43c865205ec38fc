"""The result of an audit, as indices, a table and a plot."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Subset
lazy from matplotlib.figure import Figure

from lightning_adv.poisoning.label_flips import LabelFlip
from lightning_adv.poisoning.loading import ExampleSource
from lightning_adv.poisoning.signatures import Signature
from lightning_adv.utils import batches
from lightning_adv.utils.imports import require_extra

_MEAN_IMAGE_COUNT = 64


@dataclass(frozen=True, eq=False, repr=False)
class Audit:
    """The result of `audit`. Its string form is a table of the classes.

    Attributes:
        scores: For each dataset index, how far the example lies toward its class's most separated group, in standard
            deviations of the rest of the class. Infinite if its features contain NaN or infinity, and NaN if the
            loader's sampler excludes it.
        labels: The class of each index, or -1 if it is excluded.
        suspects: The indices of the suspected backdoor poisons, by descending score.
        signatures: For each class its most separated group, whether or not it exceeds the threshold.
        unchecked_classes: The classes that are too small to audit.
        layers: The layers that were read.
        label_suspects: The indices of the examples that may be mislabeled, roughly the likeliest first.
        label_flips: The pairs of classes between which many labels appear to be flipped, the largest first.
    """

    scores: Tensor
    labels: Tensor
    suspects: Tensor
    signatures: dict[int, Signature]
    unchecked_classes: list[int]
    layers: list[str]
    examples: ExampleSource
    input_key: batches.Key | None = None
    label_suspects: Tensor = field(default_factory=lambda: torch.zeros(0, dtype=torch.long))
    label_flips: list[LabelFlip] = field(default_factory=list)

    @property
    def poisoned_classes(self) -> list[int]:
        """The classes that appear to be the target of a backdoor, the most separated first."""
        return [label for label in self._rank_classes() if self.signatures[label].poisoned]

    @property
    def keep(self) -> Tensor:
        """The indices that are not in `suspects`, ascending."""
        return self._exclude_indices(self.suspects)

    def filtered(self, dataset: Any = None, *, drop_label_suspects: bool = False) -> Subset[Any]:
        """Return the dataset without `suspects`.

        Args:
            dataset: Another view of the same examples, such as an augmented one. By default the audited dataset.
            drop_label_suspects: Whether to remove `label_suspects` too, of which even clean data can have many.
        """
        dataset = self.examples.dataset if dataset is None else dataset
        if len(dataset) != len(self.scores):
            raise ValueError(f"The audit covers {len(self.scores)} examples, but dataset has {len(dataset)}.")
        dropped = torch.cat([self.suspects, self.label_suspects]) if drop_label_suspects else self.suspects
        return Subset(dataset, self._exclude_indices(dropped).tolist())

    def pictures(self, indices: Tensor) -> Tensor | None:
        """Return those inputs, jointly scaled to [0, 1], or `None` unless they are gray or RGB images of one size."""
        loader = self.examples.create_loader(indices)
        inputs = [batches.get_entry(batch, batches.find_input(batch, self.input_key)) for batch in loader]
        if len({x.shape[1:] for x in inputs}) != 1 or inputs[0].ndim != 4 or inputs[0].shape[1] not in (1, 3):
            return None
        images = torch.cat(inputs).float().nan_to_num(0, 0, 0)
        return (images - images.min()) / (images.max() - images.min()).clamp(min=1e-30)

    def plot(self, class_names: Sequence[str] | None = None, count: int = 8) -> Figure:
        """Plot each poisoned class or, if there is none, the class nearest to its threshold. Requires matplotlib.

        A row shows the class's scores, its `count` highest-scoring images, and the mean of up to 64 of them, in which a
        trigger at a fixed position stays sharp.
        """
        with require_extra("plots"):
            from matplotlib.figure import Figure

        labels = self.poisoned_classes or self._rank_classes()[:1]
        figure = Figure(figsize=(5.5 + count, 2.2 * len(labels)), layout="constrained")
        rows = figure.subplots(len(labels), count + 2, squeeze=False, width_ratios=[4] + [1] * (count + 1))
        for label, (histogram, *image_axes) in zip(labels, rows, strict=True):
            members = ((self.labels == label) & self.scores.isfinite()).nonzero()[:, 0]
            scores = self.scores[members]
            is_suspect = torch.isin(members, self.suspects)
            parts = [scores[~is_suspect].numpy(), scores[is_suspect].numpy()]
            histogram.hist(parts, 60, stacked=True, log=True, label=["kept", "suspects"], color=["0.6", "C3"])
            name = f"Class {label}" if class_names is None else class_names[label]
            status = "looks poisoned" if self.signatures[label].poisoned else "is the closest, and looks clean"
            histogram.set_title(f"{name} {status}", parse_math=False, fontsize=10)
            histogram.set(xlabel="score", ylabel="examples")
            histogram.legend(fontsize=8)
            image_count = max(count, min(_MEAN_IMAGE_COUNT, self.signatures[label].size))
            self._plot_images(image_axes, members[scores.argsort(descending=True)[:image_count]])
        return figure

    def __repr__(self) -> str:
        lines = [f"{len(self.suspects)} suspects among {len(self.examples.indices)} examples"]
        lines.append("class  separation  threshold  group  suspects")
        for label in self._rank_classes()[: max(10, len(self.poisoned_classes))]:
            row = self.signatures[label]
            lines.append(f"{label:5} {row.separation:11.1f} {row.threshold:10.1f} {row.size:6} {row.suspect_count:9}")
        lines.append(f"{len(self.label_suspects)} label suspects")
        for flip in self.label_flips[:10]:
            lines.append(f"  about {flip.estimated_count} examples labeled {flip.label} resemble class {flip.source}")
        if self.unchecked_classes:
            lines.append(f"Too small to audit: classes {self.unchecked_classes}")
        return "\n".join(lines)

    def _plot_images(self, image_axes: list[Any], indices: Tensor) -> None:
        for axes in image_axes:
            axes.set_axis_off()
        images = self.pictures(indices)
        if images is None:
            return
        shown = [(f"#{index}", image) for index, image in zip(indices.tolist(), images, strict=True)]
        shown = [*shown[: len(image_axes) - 1], ("mean", images.mean(0))]
        for axes, (title, image) in zip(image_axes, shown, strict=False):
            axes.imshow(image.expand(3, -1, -1).permute(1, 2, 0).clamp(0, 1).numpy())
            axes.set_title(title, fontsize=8)

    def _exclude_indices(self, indices: Tensor) -> Tensor:
        return self.examples.indices[~torch.isin(self.examples.indices, indices)]

    def _rank_classes(self) -> list[int]:
        return sorted(self.signatures, key=lambda label: self.signatures[label].strength, reverse=True)
