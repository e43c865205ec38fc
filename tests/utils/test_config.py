from dataclasses import dataclass, field

import numpy as np
import pytest

from lightning_adv.utils.config import OMIT_DEFAULT, Configurable, UnknownConfigError


@dataclass(frozen=True)
class Shape(Configurable):
    sizes: tuple = ()
    label: str | None = field(default=None, metadata=OMIT_DEFAULT)

    def __post_init__(self):
        if self.label == "":
            raise ValueError("label is empty")


class Cube(Shape):
    pass


def test_config_has_builtin_types_and_omits_marked_default():
    config = Cube((np.int64(2),)).to_config()
    assert config == {"name": "Cube", "sizes": [2]}
    assert type(config["sizes"][0]) is int
    assert Cube(label="a").to_config()["label"] == "a"


def test_from_config_resolves_subclass_case_insensitively():
    assert Shape.from_config({"name": "CUBE", "label": "a"}) == Cube(label="a")


@pytest.mark.parametrize("config", [{"name": "Sphere"}, {}, "Cube", 0.03])
def test_unknown_config_lists_subclasses(config):
    with pytest.raises(UnknownConfigError, match="Cube, Shape"):
        Shape.from_config(config)


def test_invalid_field_is_not_an_unknown_config():
    with pytest.raises(ValueError, match="label is empty") as error:
        Shape.from_config({"name": "Cube", "label": ""})
    assert not isinstance(error.value, UnknownConfigError)
