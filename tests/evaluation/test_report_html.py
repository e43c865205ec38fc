import base64
import io
from html.parser import HTMLParser
from pathlib import Path

import pytest
import torch
from PIL import Image

from lightning_adv import Linf
from tests.evaluation.reports import (
    CLASS_NAMES,
    build_curve_report,
    build_dense_report,
    build_regression_report,
    build_report,
    build_union_report,
)


class Page(HTMLParser):
    """The elements and text nodes of a report's page."""

    def __init__(self, report, **options):
        super().__init__()
        self.elements = []
        self.texts = []
        report.save_html("report.html", **options)
        self.feed(Path("report.html").read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.texts.append(data.strip())

    def find_all(self, tag):
        return [attributes for name, attributes in self.elements if name == tag]


def build_image_report(shape=(3, 4, 4)):
    clean = torch.full((20, *shape), -1.0)
    threat = Linf(0.1, mean=0.6, std=0.2).to_config()
    return build_report(threat=threat, clean_examples=clean, examples=clean + 0.5, predictions=torch.full((20,), 3))


def test_page_shows_metrics_curve_classes_and_warnings():
    page = Page(build_curve_report(findings=["Zero gradient."]))
    assert {"80.00%", "50.00%", "95% interval 27.20% to 72.80%", "Zero gradient.", "4/255: 70.00%"} <= set(page.texts)
    assert page.find_all("polyline")[0]["points"].split() == ["56.0,64.0", "336.0,88.0", "616.0,136.0"]


def test_names_stay_text_and_page_loads_no_resources():
    name = '"><img src=x onerror=alert(1)>{{ 7 * 7 }}'
    page = Page(build_union_report(conditions={"checkpoint": name}, findings=[name], attack=name))
    assert {*CLASS_NAMES, name, "L2(eps=0.5)"} <= set(page.texts)
    assert not page.find_all("script")
    assert not [attributes for _, attributes in page.elements if attributes.keys() & {"src", "href"}]


@pytest.mark.parametrize(
    ("report", "expected"), [(build_regression_report(), "robust MSE"), (build_dense_report(), "robust mIoU")]
)
def test_page_shows_task_metrics(report, expected):
    assert expected in Page(report).texts


def test_images_are_embedded_only_on_request():
    report = build_image_report()
    assert not Page(report).find_all("img")
    page = Page(report, max_examples=1)
    pixels = []
    for attributes in page.find_all("img"):
        with Image.open(io.BytesIO(base64.b64decode(attributes["src"].partition(",")[2]))) as image:
            pixels.append(image.getpixel((0, 0))[0])
    assert pixels == pytest.approx([0.4 * 255, 255, 0.5 * 255], abs=1)
    assert {"4,", "=1+1,", "größe,"} <= set(page.texts)


@pytest.mark.parametrize(
    ("report", "message"), [(build_report(), "keep_examples=True"), (build_image_report((7,)), r"shape \(7,\)")]
)
def test_examples_require_kept_images(report, message):
    with pytest.raises(ValueError, match=message):
        report.save_html("report.html", max_examples=2)
    assert not Path("report.html").exists()
