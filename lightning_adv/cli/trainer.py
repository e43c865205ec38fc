"""`lightning-adv fit`, `validate` and `test`."""

import sys
from typing import Any

from lightning.pytorch import LightningDataModule, LightningModule
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

from lightning_adv.callbacks import AdversarialTraining, RobustEvaluation
from lightning_adv.cli.class_paths import has_class_path, import_class_paths, read_settings
from lightning_adv.data import ImageData
from lightning_adv.evaluation.config import CurveSpec
from lightning_adv.module import AdversarialClassifier
from lightning_adv.utils.io import append_to_stem, check_archive_complete, check_writable, resolve_path
from lightning_adv.utils.logging import logger

_DESCRIPTION = (
    "Adversarial training and robust evaluation. In addition to the subcommands below, `lightning-adv evaluate` "
    "evaluates a pretrained model and `lightning-adv compare` tabulates reports."
)
_TEST_OPTIONS = ("report", "html", "curve", "resume")


class _TrainerCLI(LightningCLI):
    @staticmethod
    def subcommands() -> dict[str, set[str]]:
        return {name: skipped for name, skipped in LightningCLI.subcommands().items() if name != "predict"}

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument("--report", type=str | None, help="test: the path of the JSON report.")
        parser.add_argument("--html", type=str | None, help="test: the path of the HTML report.")
        parser.add_argument("--curve", type=CurveSpec, default=False, help="test: more epsilon values, or true.")
        parser.add_argument("--resume", type=str | None, help="test: a directory for resuming after an interruption.")
        pretrained_help = "validate, test: the model's constructor loads trained weights, so --ckpt_path is optional."
        parser.add_argument("--pretrained", type=bool, default=False, help=pretrained_help)

    def _parse_ckpt_path(self) -> None:
        """Lightning would let a checkpoint's settings override the arguments, and so test at the training epsilon."""

    def before_instantiate_classes(self) -> None:
        options = self.config[self.subcommand]
        if self.subcommand != "test" and any(options[name] for name in _TEST_OPTIONS):
            logger.warning("--report, --html, --curve and --resume apply to `test` only.")
        if options.ckpt_path:
            filesystem, name = resolve_path(options.ckpt_path)
            if filesystem.isfile(name):
                check_archive_complete(options.ckpt_path)
        elif self.subcommand != "fit" and not (options.pretrained or _names_pretrained_network(options.model)):
            raise ValueError(
                f"`{self.subcommand}` without --ckpt_path would score untrained weights. Pass --ckpt_path, "
                "or --pretrained true if the model's constructor loads trained weights."
            )

    def after_instantiate_classes(self) -> None:
        if not isinstance(self.datamodule, ImageData):
            return
        owners = [self.model, *self._get_callbacks()]
        threats = [each.threat for each in owners if isinstance(each, AdversarialClassifier | AdversarialTraining)]
        threats += [threat for each in owners if isinstance(each, RobustEvaluation) for threat in each.threats.values()]
        for threat in threats:
            if threat.std is not None:
                raise ValueError(
                    f"The threat has mean={threat.mean} and std={threat.std}, but ImageData's images are not "
                    "normalized. Normalize inside the network: put mean and std beside its name."
                )

    def before_test(self) -> None:
        options = self.config["test"]
        evaluation = self._find_evaluation()
        if options.html:
            check_writable(options.html)
        attributes = {"report_path": options.report, "curve": options.curve, "resume": options.resume}
        for attribute, value in attributes.items():
            if value:
                setattr(evaluation, attribute, value)

    def after_test(self) -> None:
        if not self.trainer.is_global_zero:
            return
        for name, report in self._find_evaluation().reports.items():
            print(f"{name}\n{report}")
            if html_path := self.config["test"].html:
                report.save_html(append_to_stem(html_path, name and f"-{name.replace('/', '-')}"))

    def _get_callbacks(self) -> list[Any]:
        return self.trainer.callbacks  # type: ignore[attr-defined]

    def _find_evaluation(self) -> RobustEvaluation:
        """Return the callback that logs `test/robust_acc` or, if there is none, the first named one."""
        candidates = [callback for callback in self._get_callbacks() if isinstance(callback, RobustEvaluation)]
        if isinstance(self.model, AdversarialClassifier):
            candidates.append(self.model.evaluation)
        if not candidates:
            raise ValueError(
                f"`test` of a {type(self.model).__name__} requires a callback with "
                "class_path: lightning_adv.callbacks.RobustEvaluation in trainer.callbacks."
            )
        return min(candidates, key=lambda callback: callback.name is not None)


def run_trainer(arguments: list[str] | None) -> None:
    """Run a Trainer subcommand. `AdversarialClassifier` and `ImageData` are used unless a `class_path` is given."""
    settings = read_settings(sys.argv[1:] if arguments is None else arguments)
    import_class_paths(settings, shorthand_keys=("model", "data"))
    is_custom_model = has_class_path(settings, "model")
    is_custom_data = has_class_path(settings, "data")
    if "data.root" in settings and "data.name" not in settings and not is_custom_data:
        raise ValueError(f"data.root={settings['data.root']!r} requires data.name, such as folder or cifar10.")
    data_class: Any = LightningDataModule if is_custom_data else ImageData
    if is_custom_model and not any(key.startswith("data.") for key in settings):
        data_class = None  # Optional, since the module may define its own loaders.
    _TrainerCLI(
        LightningModule if is_custom_model else AdversarialClassifier,
        data_class,
        subclass_mode_model=is_custom_model,
        subclass_mode_data=is_custom_data,
        args=arguments,
        seed_everything_default=0,
        auto_configure_optimizers=False,
        parser_kwargs={"prog": "lightning-adv", "description": _DESCRIPTION},
    )


def _names_pretrained_network(model_options: Any) -> bool:
    """Return whether `AdversarialClassifier`'s network has torchvision's `weights` or timm's `pretrained` option."""
    network = model_options.get("model")
    return isinstance(network, dict) and bool(network.get("weights") or network.get("pretrained"))
