"""Image directories for the tests of `ImageData`."""

from pathlib import Path

import torch
from PIL import Image

from lightning_adv.data import ImageData


def save_image(path, image=None, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    (image or Image.new("L", (2, 2))).save(path, **options)


def build_data(*args, **options):
    data = ImageData(*args, **options)
    data.prepare_data()
    data.setup("fit")
    return data


def collect_batches(loader):
    return [torch.cat(column) for column in zip(*loader, strict=True)]
