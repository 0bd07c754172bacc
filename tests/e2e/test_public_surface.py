"""The public surface is what the manual shows."""

import importlib
import inspect
import pydoc
import re
import runpy

import pytest
from helpers import ROOT
from internals import make_parser

import diffusion_kit
from diffusion_kit import Config, train

MANUAL = "".join(page.read_text("utf-8") for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")])


@pytest.mark.parametrize(
    ("module", "names"), sorted(set(re.findall(r"from (diffusion_kit[\w.]*) import (.+)", MANUAL)))
)
def test_what_the_manual_imports_is_there(module, names):
    assert all(hasattr(importlib.import_module(module), name) for name in names.split(", "))


def test_the_reference_shows_every_top_level_name():
    shown = re.findall(r"show_doc\((\w+)\)", (ROOT / "nbs/reference.ipynb").read_text("utf-8"))
    assert [name for name in dir(diffusion_kit) if name[0] != "_" and name not in shown] == []


def test_every_command_that_the_manual_names_is_there():
    commands = re.search(r"\{(.*?)\}", make_parser().format_usage().replace("\n", ""))[1].split(",")
    assert set(re.findall(r"diffusion-kit (\w+)", MANUAL)) <= set(commands)


def test_the_changelog_begins_with_this_version():
    assert re.search(r"(?m)^## (.*)", (ROOT / "CHANGELOG.md").read_text("utf-8"))[1] == diffusion_kit.__version__


@pytest.mark.parametrize(("script", "page"), [("settings_page", "settings"), ("translation_page", "coming-from")])
def test_a_made_page_is_up_to_date(script, page, capsys):
    runpy.run_path(ROOT / f"scripts/{script}.py", run_name="__main__")
    assert capsys.readouterr().out == (ROOT / f"docs/{page}.md").read_text("utf-8"), "run `make export`"


def test_help_explains_each_setting_and_argument():
    about_config, about_train = (pydoc.render_doc(each, renderer=pydoc.plaintext) for each in (Config, train))
    assert all(f"{name}: {field.description}" in about_config for name, field in Config.model_fields.items())
    assert all(re.search(rf"\n +- {name}: \w+ \w+", about_train) for name in inspect.signature(train).parameters)
