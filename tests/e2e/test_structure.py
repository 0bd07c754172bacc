"""The layers stay apart, modules keep to their own members, and the notebooks read like a course."""

import ast
import graphlib
import importlib.util
import json
import re

import pytest
from helpers import ROOT
from internals import FAMILIES, METHODS

PACKAGE = ROOT / "diffusion_kit"
TREES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts): ast.parse(path.read_text("utf-8"))
    for path in sorted(PACKAGE.rglob("[!_]*.py"))
}
LAYERS = [
    {"errors", "utils", "importers.names", "declarations"},
    {"practice.presets"},
    {"data", "step", "backends", "ema", "lora", "objectives"},
    {"config", "importers", "store.migrate"},  # above the reusable parts, which must not know them
    {"loading"},
    {"store", "judge.verdict"},
    {"families"},
    {"runtime"},
    {"methods"},
    {"planning"},
    {"run", "export", "judge"},
    {"training", "captioner"},
    {"__init__"},
    {"ui", "cli", "practice.selftest"},
]


def layer(name):
    return next(i for i, names in enumerate(LAYERS) if name in names or name.split(".")[0] in names)


def imported(module, tree):
    "The package's modules that `tree` imports: at the top, in a function, for types only, or by name."
    package = f"diffusion_kit.{module}".rpartition(".")[0]
    for node in ast.walk(tree):
        names = []
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names = [f"{base}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Call) and re.search("(import_module|__import__)$", ast.unparse(node.func)):
            names = [getattr(node.args[0], "value", "")]
        for name in names:
            if isinstance(name, str) and name.split(".")[0] == "diffusion_kit":
                inner = name.partition(".")[2]
                yield next((found for found in (inner, inner.rpartition(".")[0]) if found in TREES), "__init__")


@pytest.mark.parametrize(
    "source",
    [
        "import diffusion_kit.ui.form",
        "from diffusion_kit.ui import form",
        "from ..ui.form import Form",
        "def later():\n from ..ui import form",
        "if TYPE_CHECKING:\n from diffusion_kit.ui.form import Form",
        "importlib.import_module('diffusion_kit.ui.form')",
    ],
)
def test_every_kind_of_import_is_seen(source):
    assert list(imported("data.items", ast.parse(source))) == ["ui.form"]


IMPORTS = {module: set(imported(module, tree)) for module, tree in TREES.items()}


def test_imports_point_down():
    upward = {(module, other) for module in IMPORTS for other in IMPORTS[module] if layer(other) > layer(module)}
    assert upward == {("run", "ui.dashboard"), ("training.sweep", "ui.sweep_table")}


def test_no_files_import_each_other_in_a_circle():
    assert len(list(graphlib.TopologicalSorter(IMPORTS).static_order())) >= len(TREES)


def test_only_families_and_methods_know_which_one_it_is():
    kinds = [*FAMILIES.values(), *METHODS.values()]
    names = {kind.__name__ for kind in kinds} | {"Pivotal"}
    words = {*METHODS, *FAMILIES, "unet", "transformer"}
    for module, tree in TREES.items():
        if module.split(".")[0] not in ("families", "methods", "practice", "loading") and module != "store.migrate":
            for node in ast.walk(tree):
                assert getattr(node, "id", None) not in names, module
                if isinstance(node, ast.Compare):
                    assert not words & {getattr(part, "value", None) for part in ast.walk(node)}, module


def test_no_module_reaches_the_private_members_of_another():
    "Those of libraries are not meant: DeepSpeed, for one, has no public way to do all that we need."
    private = {}
    for module, tree in TREES.items():
        nodes = list(ast.walk(tree))
        names = {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)}
        stored = [node for node in nodes if isinstance(getattr(node, "ctx", None), ast.Store)]
        names |= {getattr(node, "attr", None) or getattr(node, "id", "") for node in stored}
        private[module] = {name for name in names if re.match("_[a-zA-Z]", name)}
    for module, tree in TREES.items():
        used = {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
        used |= {alias.name for node in ast.walk(tree) if isinstance(node, ast.ImportFrom) for alias in node.names}
        assert not used & set().union(*private.values()) - private[module], module


def test_every_notebook_opens_with_a_title_and_a_summary():
    for path in (ROOT / "nbs/lib").rglob("[!.]*.ipynb"):
        assert re.match(r"# .+\n\n?> .+", "".join(json.loads(path.read_bytes())["cells"][0]["source"])), path
