"""The public surface only grows, and the docs list it."""

import importlib
import inspect
import re
import runpy

import pytest
from helpers import ROOT

from diffusion_kit import Config, UserError
from diffusion_kit.cli import make_parser
from diffusion_kit.families.base import Family
from diffusion_kit.families.blocks import Block
from diffusion_kit.families.codecs import Codec
from diffusion_kit.families.text_encoders import TextEncoder

MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in sorted(ROOT.glob("diffusion_kit/**/*.py"))
}


def parameters(function):
    bare = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values() if p.name != "self"]
    return str(inspect.Signature(bare))


def public_names():
    modules = map(importlib.import_module, MODULES)
    return {f"{kind.__module__}.{kind.__name__}": kind for kind in (Family, TextEncoder, Codec, Block)} | {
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
        if "config" in flags:  # its other flags are the settings
            flags = [flag for flag in flags if flag == "config" or flag in ("--gpu", "--vram", "--json")]
        yield f"diffusion-kit {command} {' '.join(flags)}"


def extends(now, before):
    "Whether calls to `before` still work: more flags, or more parameters with defaults, come after its own."
    if before.startswith("diffusion-kit"):
        return now.startswith(f"{before} ")
    if ".compare(first, second" in before:  # test_sweep.py makes the released calls
        return ".compare(first, second=None, *more, steps=None)" in now
    if "(data=None, " not in before:
        now = now.replace("(data=None, ", "(data, ")  # `subsets` may take its place
    added = re.sub(r"\(.*?\)", "", now.removeprefix(before[:-1])[:-1]).split(", ")  # less any tuple in a default
    return now.startswith(before[:-1] + ", ") and all("=" in part or part in ("", "*") for part in added)


# The first default could not be loaded without torchvision, which nothing installs.
CORRECTED_DEFAULT = "Qwen/Qwen3-VL-2B-Instruct", "HuggingFaceTB/SmolVLM-500M-Instruct"


def test_the_public_surface_is_the_snapshot():
    "Lines may be added to public.txt. Once released, none may go: a signature that grows gets a second line."
    now, listed = list(surface()), (ROOT / "tests/public.txt").read_text().splitlines()
    assert not [line for line in now if line not in listed], "add these to public.txt"
    released = [line.replace(*CORRECTED_DEFAULT) for line in listed]
    assert not [line for line in released if line not in now and not any(extends(new, line) for new in now)]


@pytest.mark.parametrize(
    ("now", "works"), [("f(a, b=1)", True), ("f(a, *, b=1)", True), ("f(a, b)", False), ("f(b=1, a)", False)]
)
def test_a_new_required_parameter_is_a_break(now, works):
    assert extends(now, "f(a)") == works


def test_the_reference_lists_every_public_name_and_command():
    page = "".join((ROOT / f"docs/{name}.md").read_text("utf-8") for name in ("reference", "adding-a-family"))
    quoted = set(re.findall(r"(?<=[`.])\w+(?=[`(])", page))
    members = {re.match(r"[\w.]+", line)[0].split(".")[-1] for line in surface() if line.startswith("diffusion_kit")}
    assert sorted(members - quoted) == []
    commands = {line.split()[1] for line in surface() if line.startswith("diffusion-kit")}
    assert commands == set(re.findall(r"\| `diffusion-kit (\w+)", page))


@pytest.mark.parametrize(("script", "page"), [("settings_page", "settings"), ("translation_page", "coming-from")])
def test_a_made_page_is_up_to_date(script, page, capsys):
    runpy.run_path(ROOT / f"scripts/{script}.py", run_name="__main__")
    assert capsys.readouterr().out == (ROOT / f"docs/{page}.md").read_text("utf-8"), "run `make export`"
