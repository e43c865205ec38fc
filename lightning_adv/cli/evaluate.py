"""`lightning-adv evaluate`."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

import torch
from jsonargparse import ActionConfigFile, ArgumentParser, Namespace
from lightning.pytorch import LightningDataModule
from torch import nn
from torch.utils.data import DataLoader
from torchvision.transforms import Normalize

from lightning_adv.adapters.model import ModelAdapter
from lightning_adv.backends.base import BackendName, Precision
from lightning_adv.cli.class_paths import has_class_path, import_class_paths, read_settings
from lightning_adv.cli.pretrained import ModelSpec, PretrainedModel, load_model, normalize_class_name
from lightning_adv.data import ImageData
from lightning_adv.data.splits import read_split_state
from lightning_adv.evaluation import evaluate
from lightning_adv.evaluation.config import AttackSpec, CurveSpec
from lightning_adv.evaluation.fingerprint import FILE_DIGEST_KEY
from lightning_adv.tasks import TaskName
from lightning_adv.threats import Threat
from lightning_adv.utils.io import check_writable
from lightning_adv.utils.validation import validate_int

_FORWARDED_OPTIONS = ("curve", "resume", "seed", "precision", "backend", "targets", "task", "ignore_index")


def run_evaluate(arguments: Sequence[str]) -> None:
    """Evaluate the robustness of a trained classifier: a timm or Hugging Face model, or a class with weights."""
    settings = read_settings(arguments)
    import_class_paths(settings, shorthand_keys=("data",))
    parser = _build_parser(has_class_path(settings, "data"))
    config = parser.parse_args(arguments)
    for path in filter(None, (config.report, config.html)):
        check_writable(path)
    if validate_int(config.html_examples, "html_examples", 0) and not config.html:
        raise ValueError(f"html_examples={config.html_examples} requires --html.")
    torch.manual_seed(config.seed)
    options = parser.instantiate(config)
    threat = Threat.from_config(options.threat)
    model = load_model(options.model, options.weights, options.num_classes, options.pretrained)
    network = _add_normalization(model, options, threat).eval()
    network.to(options.device or torch.accelerator.current_accelerator(check_available=True) or "cpu")
    conditions = {"model": _describe_model(config.model), "checkpoint": options.weights}
    if threat.std is None:
        conditions |= {"mean": model.mean, "std": model.std}
    if isinstance(options.data, LightningDataModule):
        loader = _build_custom_loader(options.data)
    else:
        defaults = {name: value for name, value in model.image_options.items() if f"data.{name}" not in settings}
        data = ImageData(**options.data.as_dict() | defaults)
        loader, data_conditions = _build_image_loader(data, model, network, options.max_examples)
        conditions |= data_conditions
    keywords = {name: options[name] for name in _FORWARDED_OPTIONS}
    keywords |= {"max_examples": options.max_examples, "keep_examples": options.html_examples > 0}
    report = evaluate(network, loader, threat, options.attack, **keywords)
    report = replace(report, conditions=report.conditions | conditions)
    print(report)
    if options.report:
        report.save(options.report)
    if options.html:
        report.save_html(options.html, options.html_examples)


def _build_parser(is_custom_data: bool) -> ArgumentParser:
    parser = ArgumentParser(prog="lightning-adv evaluate", description=run_evaluate.__doc__)
    parser.add_argument("-c", "--config", action=ActionConfigFile, help="A YAML or JSON file of these options.")
    parser.add_argument("--model", type=ModelSpec, required=True, help="A timm or Hugging Face name, or a class_path.")
    parser.add_argument("--threat", type=Threat | dict[str, Any], required=True, help="{name: Linf, eps: 4/255}")
    arguments: dict[str, tuple[Any, Any, str]] = {
        "weights": (str | None, None, "A state dict, safetensors file or Lightning checkpoint."),
        "pretrained": (bool, False, "The constructor of the class_path loads trained weights."),
        "num_classes": (int | None, None, "The output count of a named model with fine-tuned weights."),
        "mean": (list[float] | None, None, "Per channel. The default is from the model's config."),
        "std": (list[float] | None, None, "Per channel. The default is from the model's config."),
        "attack": (AttackSpec, "ensemble", "ensemble, autoattack, an attack or a list of attacks."),
        "targets": (int | Literal["random", "least_likely"] | None, None, "The classes of a targeted evaluation."),
        "task": (TaskName | None, None, "The task, if the outputs and labels do not determine it."),
        "ignore_index": (int | None, None, "A label to exclude."),
        "curve": (CurveSpec, False, "More epsilon values, or true."),
        "max_examples": (int | None, None, "Evaluate a fixed subset of this size."),
        "report": (str | None, None, "The path of the JSON report."),
        "html": (str | None, None, "The path of the HTML report."),
        "html_examples": (int, 0, "The number of adversarial images in the HTML report."),
        "resume": (str | None, None, "A directory for resuming after an interruption."),
        "seed": (int, 0, "The seed of the attacks."),
        "device": (str | None, None, "The default is the available accelerator."),
        "precision": (Precision, "auto", "full disables reduced precision in the attacks."),
        "backend": (BackendName, "auto", "How the attacks run the model."),
    }
    for name, (annotation, default, description) in arguments.items():
        parser.add_argument(f"--{name}", type=annotation, default=default, help=description)
    if is_custom_data:
        parser.add_subclass_arguments(LightningDataModule, "data", fail_untyped=False, required=True)
    else:
        parser.add_class_arguments(ImageData, "data", skip={"augment"}, instantiate=False)
        parser.set_defaults({"data.name": "folder"})
    return parser


def _describe_model(config: Any) -> str:
    return config if isinstance(config, str) else config.get("class_path") or config["name"]


def _add_normalization(model: PretrainedModel, options: Namespace, threat: Threat) -> nn.Module:
    """Return the network behind its normalization, unless `threat` declares that the batches are normalized."""
    if (options.mean is None) != (options.std is None):
        raise ValueError(f"Pass both --mean and --std, or neither; got mean={options.mean} and std={options.std}.")
    if options.mean is not None:
        model.mean = options.mean
        model.std = options.std
    if threat.std is None:
        return model.network if model.std is None else nn.Sequential(Normalize(model.mean, model.std), model.network)
    if options.mean is not None or isinstance(options.data, ImageData | Namespace):
        raise ValueError(
            f"The threat has mean={threat.mean} and std={threat.std}, which declare that a data module normalizes its "
            "batches. For images that are not normalized, pass only --mean and --std."
        )
    return model.network


def _build_custom_loader(data: LightningDataModule) -> Any:
    data.prepare_data()
    data.setup("test")
    loader = data.test_dataloader()
    if isinstance(loader, list | tuple | dict):
        raise ValueError(f"{type(data).__name__}.test_dataloader() returns {len(loader)} loaders, but 1 is required.")
    return loader


def _build_image_loader(
    data: ImageData, model: PretrainedModel, network: nn.Module, max_examples: int | None
) -> tuple[DataLoader[Any], dict[str, Any]]:
    """Return a loader of the evaluation images with the model's class indices, and the conditions that describe it."""
    data.prepare_data()
    splits = data.source.splits
    if model.checkpoint is not None:
        data.load_state_dict(read_split_state(model.checkpoint))
    if splits.keys() & {"test", "val"}:
        split = "test" if "test" in splits else "val"
        samples = data.get_samples(split)
    elif model.checkpoint is not None or data.name != "folder":
        # The weights may have been trained on the other images.
        split = "held-out test"
        samples = data.get_samples("test")
    else:
        split = "all images"
        samples = splits["train"]
    if max_examples is not None:
        # Image directories are sorted by class.
        order = torch.randperm(len(samples), generator=torch.Generator().manual_seed(0))
        samples = [samples[index] for index in order[: validate_int(max_examples, "max_examples", 1)].tolist()]
    dataset = data.build_dataset(samples)
    x = dataset[0][0][None].to(next(network.parameters()).device)
    output_count = ModelAdapter(network).bind((x, torch.zeros(1, dtype=torch.long, device=x.device))).info.class_count
    class_count = max(output_count, 2)
    dataset.labels = _map_classes(data.classes, model.class_indices, class_count)
    names = {index: name for name, index in dataset.labels.items()}
    dataset.classes = [names.get(index, str(index)) for index in range(class_count)]
    conditions: dict[str, Any] = {"data": data.name, "split": split}
    if data.name == "folder":
        conditions |= {"data": data.root, "image_size": data.image_size, "crop_fraction": data.crop_fraction}
        conditions[FILE_DIGEST_KEY] = _compute_file_digest(samples)
    return data.build_loader(dataset), conditions


def _compute_file_digest(samples: Sequence[Any]) -> str:
    digest = hashlib.sha256()
    for sample in samples:
        digest.update(sample.filesystem.cat_file(sample.path))
    return digest.hexdigest()[:16]


def _map_classes(classes: list[str], known_indices: dict[str, int], output_count: int) -> dict[str, int]:
    """Return the output index of each class: by the model's class names, by a numeric name, or in sorted order."""
    by_name = {name: known_indices.get(normalize_class_name(name), -1) for name in classes}
    by_number = {name: int(name) if name.isdecimal() else -1 for name in classes}
    by_order = {name: index for index, name in enumerate(classes) if len(classes) == output_count}
    # A model without class names was probably trained on these directories, where "10" sorts before "2".
    candidates = (by_name, by_number, by_order) if known_indices else (by_order, by_number)
    for labels in candidates:
        if labels and all(0 <= index < output_count for index in labels.values()):
            return labels
    unknown = [name for name, index in by_name.items() if index < 0]
    raise ValueError(
        f"The model has {output_count:,} outputs and the data has {len(classes):,} classes, of which {unknown[:10]} "
        "are not class names of the model. Name each class directory as the model does, or by its output index."
    )
