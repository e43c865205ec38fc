"""Image data sets for the command line and the examples."""

from lightning_adv.data.image_data import ImageData

__all__ = ["ImageData"]
