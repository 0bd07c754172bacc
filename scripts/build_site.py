"""Builds the site in _docs. The pages keep their places in the repository, so their links work in both."""

import re
import shutil
from pathlib import Path

import yaml
from fastcore.nbio import read_nb, write_nb
from nbdev import processors
from nbdev.quarto_render import render_quarto

STAGE, SITE = Path("_proc"), Path("_docs")
LESSON_LIST = Path("nbs/lib/README.md")
LESSONS = [f"nbs/lib/{name}" for name in re.findall(r"\]\((\S+\.ipynb)\)", LESSON_LIST.read_text("utf-8"))]


class Reference(processors.FilterDefaults):
    "nbdev's usual steps, less its links to a public address."

    def base_procs(self) -> list[object]:
        return [step for step in super().base_procs() if step is not processors.add_links]


class Lesson(Reference):
    "A lesson shows its source and its saved outputs, and nothing is run."

    def base_procs(self) -> list[object]:
        left_out = processors.add_show_docs, processors.exec_show_docs, processors.rm_export
        return [tidy, *(step for step in super().base_procs() if step not in left_out)]


def tidy(cell: processors.NbCell) -> None:
    "Drop the line that names the module, and fold the cells that only import."
    if cell.cell_type != "code":
        return
    if "default_exp" in cell.directives_:
        del cell["source"]
    elif all(type(statement).__name__.startswith("Import") for statement in cell.parsed_() or []):
        cell.source = f"#| code-fold: true\n#| code-summary: Imports\n{cell.source}"


def staged(path: str | Path) -> Path:
    target = STAGE / str(path).replace("README.md", "index.md")
    target.parent.mkdir(parents=True, exist_ok=True)
    return target


def stage_page(path: Path) -> None:
    "Its first heading becomes its title."
    title, _, text = path.read_text("utf-8").partition("\n")
    text = re.sub(r"(\]\([^):]*)README\.md", r"\1index.md", text)
    staged(path).write_text(f"---\ntitle: {title.removeprefix('# ')}\n---\n{text}", "utf-8")


def stage_notebook(path: str, steps: Reference) -> None:
    notebook = read_nb(path)
    steps(notebook)
    write_nb(notebook, staged(path))


shutil.rmtree(STAGE, ignore_errors=True)
shutil.copytree("docs", STAGE / "docs", ignore=shutil.ignore_patterns("_quarto.yml"))
shutil.copy("LICENSE", STAGE)
for page in [Path("README.md"), Path("CHANGELOG.md"), LESSON_LIST, *Path("docs").glob("*.md")]:
    stage_page(page)
for name in ["nbs/reference.ipynb", "nbs/commands.ipynb"]:
    stage_notebook(name, Reference())
for name in [*LESSONS, "nbs/train/own_loop.ipynb"]:
    stage_notebook(name, Lesson())

config = yaml.safe_load(Path("docs/_quarto.yml").read_text("utf-8"))
sections = {each["section"]: each for each in config["website"]["sidebar"]["contents"] if "section" in each}
sections["Lessons"]["contents"] = LESSONS
staged("_quarto.yml").write_text(yaml.safe_dump(config, sort_keys=False), "utf-8")
render_quarto(STAGE, SITE)
