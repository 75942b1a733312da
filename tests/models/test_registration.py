"""Families from outside the package."""

import re
from pathlib import Path

import pytest

from sennit import models
from sennit.models.llama import Llama
from tests.support.checkpoints import copy_checkpoint, edit_json, random_model, reference, save
from tests.support.errors import refused
from tests.support.logprobs import assert_matches_transformers

PAGE = (Path(__file__).parents[2] / "docs" / "adding-a-family.md").read_text()


@pytest.fixture(autouse=True)
def no_registered_family(monkeypatch):
    monkeypatch.setattr(models, "_registered", {})


def test_the_example_in_the_docs_adds_a_family(tmp_path, open_llm):
    model = random_model(model_type="arcee", mlp_bias=True)
    with refused("model_type. is 'arcee'"):
        open_llm(save(model, tmp_path))
    exec("\n".join(re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)), {})
    assert_matches_transformers(tmp_path, model)


def test_an_installed_package_adds_a_family(tmp_path, monkeypatch, open_llm):
    (tmp_path / "alpaca_family.py").write_text("from sennit.models.llama import Llama as Alpaca")
    (metadata := tmp_path / "alpaca_family-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: alpaca-family\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[sennit.families]\nalpaca = alpaca_family:Alpaca\n")
    monkeypatch.syspath_prepend(tmp_path)
    folder = copy_checkpoint(tmp_path / "model")
    edit_json(folder / "config.json", model_type="vicuna")
    with refused("is 'vicuna'; Sennit supports alpaca, "):
        open_llm(folder)
    edit_json(folder / "config.json", model_type="alpaca")
    assert_matches_transformers(folder, reference())


@pytest.mark.parametrize(
    ("model_type", "family", "cause"),
    [
        ("llama", Llama, "its own family for 'llama'"),
        ("alpaca", dict, "expected a subclass of sennit.models.Decoder"),
    ],
)
def test_a_bad_registration_is_refused(model_type, family, cause):
    with pytest.raises(ValueError, match=cause):
        models.register_family(model_type, family)
