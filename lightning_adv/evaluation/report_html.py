"""The HTML page of a report."""

import base64
import io
from typing import TYPE_CHECKING, Any

from torch import Tensor
lazy from jinja2 import Environment, PackageLoader, StrictUndefined

from lightning_adv.evaluation import report_text
from lightning_adv.evaluation.report_storage import CLEAN
from lightning_adv.threats import Linf
from lightning_adv.utils.images import is_image_batch, scale_for_display, to_pil_image
from lightning_adv.utils.validation import validate_int

if TYPE_CHECKING:
    from lightning_adv.evaluation.report import Report


def render_html(report: Report, max_examples: int) -> str:
    """Return a page without scripts or external resources that embeds up to `max_examples` adversarial images."""
    max_examples = validate_int(max_examples, "max_examples", 0)
    environment = Environment(
        loader=PackageLoader("lightning_adv.evaluation"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    examples = _build_examples(report, max_examples) if max_examples else []
    return environment.get_template("report.html").render(report=report, text=report_text, examples=examples, zip=zip)


def _build_examples(report: Report, max_examples: int) -> list[dict[str, Any]]:
    if report.examples is None or report.clean_examples is None:
        raise ValueError(
            f"max_examples={max_examples} requires the report of an evaluation with keep_examples=True. "
            "A saved report holds no inputs."
        )
    domain = Linf(0, **report_text.get_input_domain(report.threat))
    indices = sorted(range(len(report.clean_examples)), key=lambda index: report.broken_by[index] in (None, CLEAN))
    examples = []
    for index in indices[:max_examples]:
        pair = [inputs[index][None].float() for inputs in (report.clean_examples, report.examples)]
        if not all(map(is_image_batch, pair)):
            raise ValueError(
                f"max_examples={max_examples} requires images of shape (1 or 3, height, width), "
                f"but example {index} has shape {tuple(pair[1].shape[1:])}."
            )
        clean, adversarial = map(domain.denormalise, pair)
        images = [_encode_png(batch[0]) for batch in scale_for_display(clean, adversarial, domain.bounds)]
        examples.append({"index": index, "images": images, "details": _describe_example(report, index)})
    return examples


def _describe_example(report: Report, index: int) -> dict[str, str]:
    details = {}
    for name, classes in (("label", report.labels), ("target", report.targets), ("prediction", report.predictions)):
        if classes is not None:
            value = classes[index]
            indices = [int(value)] if value.numel() == 1 else value.nonzero()[:, 0].tolist()
            details[name] = ", ".join(map(report.get_class_name, indices))
    attack = report.broken_by[index]
    details["attack"] = {None: "none succeeded", CLEAN: "misclassified without an attack"}.get(attack, str(attack))
    return details


def _encode_png(image: Tensor) -> str:
    buffer = io.BytesIO()
    to_pil_image(image).save(buffer, "PNG")
    return base64.b64encode(buffer.getvalue()).decode()
