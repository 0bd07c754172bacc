"""The manual's code runs as it is printed, and its links lead somewhere."""

import re

import pytest
from helpers import ROOT
from internals import registry

PAGES = [ROOT / "README.md", ROOT / "nbs/lib/README.md", *sorted(ROOT.glob("docs/*.md"))]


def run_page(name, changes=()):
    code = "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / f"docs/{name}.md").read_text("utf-8"), re.DOTALL))
    for old, new in changes:
        assert old in code
        code = code.replace(old, new)
    names = {}
    exec(code, names)
    return names


def test_adding_a_family(monkeypatch):
    monkeypatch.setattr(registry, "FAMILIES", dict(registry.FAMILIES))
    assert run_page("adding-a-family")["run"].state == "finished"


def test_your_first_lora():
    changes = [
        ('"google/ddpm-cifar10-32"', '"untrained-ddpm", steps=2'),
        ('"photos"', '"practice-subject"'),
    ]
    assert run_page("first-lora", changes)["run"].state == "finished"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            titles = re.findall(r"(?m)^#+ (.*)", target.read_text("utf-8"))
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles], anchor
