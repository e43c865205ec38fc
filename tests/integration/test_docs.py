import doctest
import importlib
import pkgutil
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import lightning_adv
from tests.helpers import PlainModule, build_loader, build_trainer

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]


def extract_code(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL))


def list_anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize(
    "page", [page for page in PAGES[1:] if extract_code(page)], ids=lambda page: str(page.relative_to(ROOT))
)
@pytest.mark.filterwarnings("ignore:You passed in a `val_dataloader` but have no `validation_step`")
def test_page_code_runs(page):
    exec(extract_code(page), {"__name__": __name__})


def test_readme_code_runs_on_a_user_module():
    names = {"L": SimpleNamespace(Trainer=lambda callbacks: build_trainer(*callbacks)), "module": PlainModule()}
    exec(
        extract_code(PAGES[0]),
        names | dict.fromkeys(("train_loader", "val_loader", "test_loader"), build_loader()),
        names,
    )
    assert "test/robust_acc" in names["trainer"].callback_metrics


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_link_targets_exist(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        path = page.parent / target if target else page
        assert path.exists()
        assert not anchor or anchor in list_anchors(path)


def test_doctests_pass():
    names = [module.name for module in pkgutil.walk_packages(lightning_adv.__path__, "lightning_adv.")]
    results = [doctest.testmod(importlib.import_module(name), extraglobs={"torch": torch}) for name in names]
    assert sum(result.failed for result in results) == 0 < sum(result.attempted for result in results)
