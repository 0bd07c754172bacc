"""The public surface stays, stored runs keep opening, and the layers stay apart."""

import ast
import importlib
import inspect
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT, distance, go, saved, stock
from safetensors.torch import load_file

from diffusion_kit import Config, Run, UserError
from diffusion_kit.cli import make_parser

MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in sorted(ROOT.glob("diffusion_kit/**/*.py"))
}


def parameters(function):
    bare = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values() if p.name != "self"]
    return str(inspect.Signature(bare))


def public_names():
    modules = map(importlib.import_module, MODULES)
    return {
        f"{module.__name__}.{name}": getattr(module, name)
        for module in modules
        for name in getattr(module, "__all__", [])
    }


def surface():
    for name, thing in public_names().items():
        ours = [kind for kind in getattr(thing, "__mro__", []) if kind.__module__.startswith("diffusion_kit")]
        yield name + ("" if thing in (Config, UserError) or name.endswith(".Trainer") else parameters(thing))
        for member in sorted(
            {member for kind in ours for member in vars(kind) if not member.startswith(("_", "model_"))}
        ):
            value = getattr(thing, member)
            yield f"{name}.{member}{parameters(value) if callable(value) else ''}"
    yield from (f"Config.{name} = {field.default!r}" for name, field in Config.model_fields.items())
    for command, parser in make_parser()._subparsers._group_actions[0].choices.items():
        flags = [action.option_strings[-1] if action.option_strings else action.dest for action in parser._actions]
        own = [flag for flag in flags if command not in ("train", "plan") or flag == "config"]
        yield f"diffusion-kit {command} {' '.join(own)}"


def test_the_public_surface_is_the_snapshot():
    "Lines may be added to public.txt. Once released, none may go."
    assert list(surface()) == (ROOT / "tests/public.txt").read_text().splitlines()


def test_the_reference_lists_every_public_name_and_setting():
    page = (ROOT / "docs/reference.md").read_text("utf-8")
    assert not [name for name in public_names() if f"`{name.split('.')[-1]}" not in page]
    made = subprocess.check_output([sys.executable, ROOT / "scripts/settings_page.py"], encoding="utf-8")
    assert made == (ROOT / "docs/settings.md").read_text("utf-8"), "run `make export`"


LAYERS = [
    {"errors", "files", "text"},
    {"config", "practice.presets", "practice.shapes"},
    {"data", "step", "ema", "lora", "objectives", "randomness"},
    {"families"},
    {"methods"},
    {"training", "run", "export"},
    {"ui", "cli", "practice.demo"},
]


def layer(name):
    return next(i for i, names in enumerate(LAYERS) if name in names or name.split(".")[0] in names)


def test_imports_point_down():
    upward = set()
    for module, path in MODULES.items():
        for node in ast.walk(ast.parse(path.read_text("utf-8"))) if path.name[0] != "_" else []:
            if isinstance(node, ast.ImportFrom) and (node.level or node.module.startswith("diffusion_kit")):
                target = importlib.util.resolve_name("." * node.level + node.module, module.rpartition(".")[0])
                here, there = (name.removeprefix("diffusion_kit.") for name in (module, target))
                if layer(there) > layer(here) or (there == "config" and layer(here) == 2):
                    upward.add((here, there))
    assert upward == {("run", "ui.dashboard")}


@pytest.mark.parametrize("fixture", sorted(path.name for path in (ROOT / "tests/formats").glob("*/")))
def test_a_stored_run_opens_loads_and_resumes(fixture):
    run = Run(shutil.copytree(ROOT / "tests/formats" / fixture, "stored"))
    assert (run.state, run.step) == ("finished", 2)
    stored = load_file(run.export())
    assert stock(run) and run.sample("a heart", steps=1)
    shutil.rmtree(run.path / "export")
    assert distance(load_file(run.export()), stored) == 0

    before, resumed = saved(run), go(run.config.replace(steps=4))
    straight = go(resumed.config.replace(out="straight"))
    assert distance(saved(resumed), saved(straight)) < 0.01 * distance(saved(straight), before)  # made on another CPU


@pytest.mark.parametrize("file", ["config.toml", "run.json", "export/export.json"])
def test_a_later_format_is_refused(file):
    path = Path(shutil.copytree(ROOT / "tests/formats/1-lora", "stored"), file)
    path.write_text(re.sub(r'(format"?:? =? ?)1', r"\g<1>99", path.read_text()))
    with pytest.raises(UserError, match="Upgrade"):
        Run("stored").export()
