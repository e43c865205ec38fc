"""The data module for image classification."""

import os
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from lightning.pytorch import LightningDataModule
from PIL import ImageOps
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms import v2

from lightning_adv.data import sources
from lightning_adv.data.sources import ImageSource, Sample, TensorSample
from lightning_adv.data.splits import SplitRule, build_split_rule, read_split_state
from lightning_adv.utils.image_files import WHITE, read_image
from lightning_adv.utils.validation import validate_int


class ImageData(LightningDataModule):
    """Images of shape (channels, height, width) with values in [0, 1], and their class indices.

    A missing validation or test split is held out from the training images. In a directory, the split of an image
    depends only on its path from the class directory, so adding or removing files moves no other image. A checkpoint
    records the split and the class indices, and loading it restores them.

    Args:
        name: `digits` (scikit-learn's, 8 x 8), `mnist`, `fashion-mnist`, `cifar10` or `folder`.
        root: The local download directory or, for `folder`, the local path or fsspec URL of the images:
            `root/<class>/`, or `root/<split>/<class>/` with splits among `train`, `val` and `test`.
        batch_size: Examples per batch and process.
        held_out: The fraction of the training images that each missing split receives; in a directory, on average.
        augment: Whether to shift training images by up to an eighth of their side and flip them at random.
        image_size: The side in pixels to which image files are resized and center-cropped. They are converted to RGB.
        num_workers: Worker processes per loader.
        crop_fraction: The fraction of an image file's shorter side that the center crop keeps.
        background: The RGB color, from 0 to 255, behind transparent pixels.
    """

    def __init__(
        self,
        name: str = "digits",
        root: str = "data",
        batch_size: int = 128,
        held_out: float = 0.1,
        augment: bool = False,
        image_size: int = 224,
        num_workers: int = 0,
        *,
        crop_fraction: float = 1.0,
        background: tuple[int, int, int] = WHITE,
    ) -> None:
        super().__init__()
        self.name: str = "".join(filter(str.isalnum, str(name).lower()))
        if self.name not in ("digits", "folder", *sources.DOWNLOADABLE):
            raise ValueError(f"Unknown data set name={name!r}. Choose digits, mnist, fashion-mnist, cifar10 or folder.")
        self.root = os.path.expanduser(root)
        if self.name in sources.DOWNLOADABLE and "://" in self.root:
            raise ValueError(f"root={root!r} must be a local directory, since torchvision downloads {name} to it.")
        if not 0 <= held_out < 0.5:
            raise ValueError(f"held_out must be in [0, 0.5), got {held_out}.")
        if not 0 < crop_fraction <= 1:
            raise ValueError(f"crop_fraction must be in (0, 1], got {crop_fraction}.")
        if len(background) != 3 or not all(value in range(256) for value in background):
            raise ValueError(f"background must be three integers in [0, 255], got {background}.")
        self.batch_size = validate_int(batch_size, "batch_size", 1)
        self.held_out = float(held_out)
        self.augment = augment
        self.image_size = validate_int(image_size, "image_size", 1)
        self.num_workers = num_workers
        self.crop_fraction = crop_fraction
        self.background = (int(background[0]), int(background[1]), int(background[2]))
        self._source: ImageSource | None = None
        self._state: dict[str, Any] = {}
        self._state_checkpoint: Any = None
        self._rule: SplitRule | None = None

    @property
    def classes(self) -> list[str]:
        """The class names in index order. Empty before `setup`."""
        return [] if self._source is None else self._get_rule().classes

    @property
    def source(self) -> ImageSource:
        """The images by the splits that the data set defines, before any are held out."""
        if self._source is None:
            if self.name == "digits":
                self._source = sources.load_digits()
            elif self.name == "folder":
                self._source = sources.load_directory(self.root)
            else:
                self._source = sources.load_downloaded(self.name, self.root)
        return self._source

    def prepare_data(self) -> None:
        if self.name in sources.DOWNLOADABLE:
            sources.DOWNLOADABLE[self.name](self.root, download=True)

    def setup(self, stage: str) -> None:
        self._source = self.source

    def state_dict(self) -> dict[str, Any]:
        return {} if self._source is None else asdict(self._get_rule())

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._state = state_dict
        self._state_checkpoint = self.trainer and self.trainer.ckpt_path
        self._rule = None

    def train_dataloader(self) -> DataLoader[Any]:
        dataset = self.build_dataset(self.get_samples("train"))
        if self.augment:
            side = dataset[0][0].shape[-1]
            dataset.transform = v2.Compose([v2.RandomCrop(side, padding=side // 8), v2.RandomHorizontalFlip()])
        return self.build_loader(dataset, shuffle=True)

    def val_dataloader(self) -> Any:
        samples = self._get_rule().apply(self.source)["val"]
        return self.build_loader(self.build_dataset(samples)) if samples else []

    def test_dataloader(self) -> DataLoader[Any]:
        return self.build_loader(self.build_dataset(self.get_samples("test")))

    def build_dataset(self, samples: Sequence[Sample]) -> ImageDataset:
        """Return a data set of `samples`, which are among those of `source`."""
        classes = self._get_rule().classes
        labels = {name: index for index, name in enumerate(classes)}
        return ImageDataset(samples, classes, labels, self.image_size, self.crop_fraction, self.background)

    def build_loader(self, dataset: Dataset[Any], shuffle: bool = False) -> DataLoader[Any]:
        """Return a loader of `dataset` with this module's batch size and workers."""
        workers = self.num_workers
        return DataLoader(dataset, self.batch_size, shuffle, num_workers=workers, persistent_workers=workers > 0)

    def get_samples(self, split: str) -> Sequence[Sample]:
        """Return the samples of `"train"`, `"val"` or `"test"`. Raises if there are none."""
        rule = self._get_rule()
        samples = rule.apply(self.source)[split]
        if not samples:
            raise ValueError(
                f"The data has no {split} images with the held-out fractions {rule.fractions}. "
                f"Add a directory named {split}, or train with another held_out."
            )
        return samples

    def _get_rule(self) -> SplitRule:
        state = self._find_checkpoint_state()
        if self._rule is None or state != self._state:
            self.load_state_dict(state)
            self._rule = build_split_rule(self.name, self.source, self.held_out, state)
        return self._rule

    def _find_checkpoint_state(self) -> dict[str, Any]:
        """Return the split state of the checkpoint that the weights of the attached Trainer's module came from."""
        if self.trainer is None:
            return self._state
        if not self.trainer.ckpt_path:
            # AdversarialClassifier.load_from_checkpoint keeps the state on the module.
            return getattr(self.trainer.lightning_module, "data_split_state", None) or self._state
        # Lightning calls load_state_dict only for a checkpoint that has a state.
        return self._state if self._state_checkpoint == self.trainer.ckpt_path else read_split_state({})


@dataclass(eq=False, repr=False)
class ImageDataset(Dataset[tuple[Tensor, int]]):
    """Decodes `samples` to float images in [0, 1]. `labels` maps a sample's class name to its index in `classes`."""

    samples: Sequence[Sample]
    classes: list[str]
    labels: dict[str, int]
    image_size: int
    crop_fraction: float
    background: tuple[int, int, int]
    transform: Callable[[Tensor], Tensor] | None = None

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        sample = self.samples[index]
        image = self._read(sample)
        if self.transform is not None:
            image = self.transform(image)
        return image if image.is_floating_point() else image / 255, self.labels[sample.class_name]

    def _read(self, sample: Sample) -> Tensor:
        if isinstance(sample, TensorSample):
            return sample.images[sample.row]
        image = read_image(sample.filesystem, sample.path, self.background)
        size = (self.image_size, self.image_size)
        return v2.functional.pil_to_tensor(ImageOps.fit(image, size, bleed=(1 - self.crop_fraction) / 2))
