"""Loading trained classifiers, with the preprocessing and class names of their own configs."""

import io
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from lightning_adv.networks import build_network
from lightning_adv.utils.imports import require_extra
from lightning_adv.utils.io import check_archive_complete, read_bytes

ModelSpec = nn.Module | dict[str, Any] | str
"""A module from a `class_path`, a config for `build_network`, or a timm or Hugging Face name."""

_IMAGENET_CLASS_COUNT = 1000


@dataclass
class PretrainedModel:
    """A network and what its config says about its inputs and outputs.

    Attributes:
        mean: Per channel, the normalization that `network` expects of inputs in [0, 1]. Likewise `std`.
        image_options: The `ImageData` arguments `image_size` and `crop_fraction`.
        class_indices: The output index by class name. One index can have several names.
        checkpoint: The content of the weights file if it is a Lightning checkpoint, without the weights.
    """

    network: nn.Module
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    image_options: dict[str, Any] = field(default_factory=dict)
    class_indices: dict[str, int] = field(default_factory=dict)
    checkpoint: dict[str, Any] | None = None


def load_model(spec: ModelSpec, weights: str | None, num_classes: int | None, pretrained: bool) -> PretrainedModel:
    """Build the model `spec` and load `weights`. A name loads its published weights unless `weights` is given."""
    if isinstance(spec, str):
        model = _load_by_name(spec, has_weights=weights is not None, num_classes=num_classes)
    elif weights is None and not pretrained:
        raise ValueError(
            "A model that is not given by a timm or Hugging Face name would have untrained weights. Pass --weights, "
            "or --pretrained true if its constructor loads trained weights."
        )
    elif isinstance(spec, Mapping):
        model = PretrainedModel(build_network(spec))
    else:
        model = _read_timm_config(spec) if hasattr(spec, "pretrained_cfg") else PretrainedModel(spec)
    if weights is not None:
        model.checkpoint = _load_weights(model.network, weights)
    return model


def _load_by_name(name: str, has_weights: bool, num_classes: int | None) -> PretrainedModel:
    if num_classes is not None and not has_weights:
        raise ValueError(f"num_classes={num_classes} would give {name} an untrained output layer. Pass --weights too.")
    if os.path.isdir(name) or ("/" in name and not name.startswith(("timm/", "hf-hub:"))):
        return _load_transformers_model(name, has_weights, num_classes)
    with require_extra("timm"):
        import timm

    timm_name = name.removeprefix("timm/")
    if not timm_name.startswith("hf-hub:") and not timm.is_model(timm_name):
        raise ValueError(
            f"model={name!r} is not a timm model, a Hugging Face name such as 'microsoft/resnet-50', "
            "or a local directory. For your own class, pass --model.class_path."
        )
    return _read_timm_config(timm.create_model(timm_name, pretrained=not has_weights, num_classes=num_classes))


def _read_timm_config(network: Any) -> PretrainedModel:
    from timm.data import ImageNetInfo, resolve_model_data_config

    config = resolve_model_data_config(network)
    image_options = {"image_size": config["input_size"][-1], "crop_fraction": min(config["crop_pct"], 1.0)}
    name_lists = [network.pretrained_cfg.get("label_names") or []]
    if not name_lists[0] and network.num_classes == _IMAGENET_CLASS_COUNT:
        name_lists = [ImageNetInfo().label_names(), ImageNetInfo().label_descriptions()]
    return PretrainedModel(network, config["mean"], config["std"], image_options, _index_class_names(name_lists))


def _load_transformers_model(name: str, has_weights: bool, num_classes: int | None) -> PretrainedModel:
    with require_extra("transformers"):
        from transformers import AutoImageProcessor, AutoModelForImageClassification

    options: Any = {} if num_classes is None else {"num_labels": num_classes, "ignore_mismatched_sizes": True}
    network, loading_info = AutoModelForImageClassification.from_pretrained(
        name, output_loading_info=True, trust_remote_code=False, **options
    )
    if loading_info["missing_keys"] and not has_weights:
        raise ValueError(f"{name} has untrained weights: its files lack {sorted(loading_info['missing_keys'])}.")
    processor = AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    # Processors spell their rescaling and normalization in many ways, so the affine map is measured.
    probes = [Image.new("RGB", (64, 64), color) for color in ("black", "white", "red")]
    pixels = processor(probes, return_tensors="pt")["pixel_values"]
    black, white, red = pixels[:, :, pixels.shape[2] // 2, pixels.shape[3] // 2].double()
    std = 1 / (white - black)
    mean = -black * std
    if not torch.allclose(red * std + mean, red.new_tensor([1, 0, 0]), atol=1e-3):
        raise ValueError(f"{name} expects channels in another order than RGB. Wrap it in a module, by class_path.")
    image_options = {"image_size": pixels.shape[-1], "crop_fraction": _get_crop_fraction(processor, pixels.shape[-1])}
    labels = [network.config.id2label[index] for index in range(network.config.num_labels)]
    class_indices = _index_class_names([labels]) if num_classes is None else {}
    statistics = [[round(value, 6) for value in values.tolist()] for values in (mean, std)]
    return PretrainedModel(network.float(), statistics[0], statistics[1], image_options, class_indices)


def _get_crop_fraction(processor: Any, image_size: int) -> float:
    resized_side = processor.size.get("shortest_edge") or processor.size.get("height") or image_size
    return getattr(processor, "crop_pct", None) or min(image_size / resized_side, 1.0)


def _index_class_names(name_lists: list[Sequence[str]]) -> dict[str, int]:
    """Return the index of each name and of each of its comma-separated synonyms, except ambiguous ones."""
    indices: dict[str, set[int]] = {}
    for names in name_lists:
        for index, name in enumerate(names):
            for synonym in (name, *name.split(",")):
                indices.setdefault(normalize_class_name(synonym), set()).add(index)
    return {name: min(candidates) for name, candidates in indices.items() if len(candidates) == 1}


def normalize_class_name(name: str) -> str:
    """Return the form of a class name that is a key of `PretrainedModel.class_indices`."""
    return name.replace("_", " ").strip().casefold()


def _load_weights(network: nn.Module, path: str) -> dict[str, Any] | None:
    """Load a safetensors file, state dict or Lightning checkpoint strictly. Return the rest of a checkpoint."""
    if path.endswith(".safetensors"):
        with require_extra("timm"):
            from safetensors.torch import load

        content: Any = load(read_bytes(path))
    else:
        check_archive_complete(path)
        content = torch.load(io.BytesIO(read_bytes(path)), map_location="cpu", weights_only=True)
    state = content.pop("state_dict", content) if isinstance(content, dict) else content
    if not isinstance(state, dict) or not all(isinstance(value, Tensor) for value in state.values()):
        raise ValueError(f"{path} is neither a state dict nor a checkpoint with the key 'state_dict'.")
    network.load_state_dict(_strip_wrapper_prefixes(state, set(network.state_dict())))
    return content if "pytorch-lightning_version" in content else None


def _strip_wrapper_prefixes(state: dict[str, Tensor], expected_keys: set[str]) -> dict[str, Tensor]:
    """Remove prefixes such as `model.` and `module.` that all keys share, if the keys then match."""
    stripped = state
    while stripped.keys() != expected_keys:
        prefixes = {key.partition(".")[0] for key in stripped}
        # An index means an nn.Sequential whose other layers have no weights, such as a normalization.
        if len(prefixes) != 1 or not prefixes.pop().isidentifier():
            return state
        stripped = {key.partition(".")[2]: value for key, value in stripped.items()}
    return stripped
