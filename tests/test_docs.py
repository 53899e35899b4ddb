import doctest
import inspect
import re
import sys
import types
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxdata as jd

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def snippets(page):
    """Each Python block, after enough blank lines for a traceback to show its line in the page."""
    text = page.read_text()
    for block in re.finditer(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        yield "\n" * text.count("\n", 0, block.start(1)) + block[1]


@pytest.mark.parametrize("page", [p for p in PAGES if any(snippets(p))], ids=lambda p: p.name)
def test_snippets_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "Agg")
    monkeypatch.setitem(sys.modules, "page", module := types.ModuleType("page"))
    for snippet in snippets(page):
        exec(compile(snippet, str(page), "exec"), vars(module))


PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module, more in [(jd, ["zip"]), (jd.features, []), (jd.augment, [])]
    for name in [*module.__all__, *more]
    if not inspect.ismodule(getattr(module, name))
}


def test_the_reference_has_every_public_name():
    pages = "".join(page.read_text() for page in (ROOT / "docs" / "reference").iterdir())
    assert sorted(re.findall(r"^::: (.*)", pages, re.MULTILINE)) == sorted(PUBLIC)
    assert [name for name, value in PUBLIC.items() if not value.__doc__] == []


def examples_of(name):
    names = {"jd": jd, "np": np, "jax": jax}
    found = doctest.DocTestFinder().find(PUBLIC[name], name, module=False, globs=names)
    return [each for each in found if each.examples and each.name.count(".") <= name.count(".") + 1]


@pytest.mark.parametrize("name", list(filter(examples_of, PUBLIC)))
def test_examples_in_docstrings_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "Agg")
    runner = doctest.DocTestRunner(optionflags=doctest.NORMALIZE_WHITESPACE | doctest.ELLIPSIS)
    assert sum(runner.run(each).failed for each in examples_of(name)) == 0


def test_every_argument_is_in_the_manual():
    manual, missing = "\n".join(page.read_text() for page in PAGES), []
    for name, value in PUBLIC.items():
        words = []
        if inspect.isfunction(value) or value in (jd.Loader, jd.RecordInput, jd.ShardShuffle):
            parameters = inspect.signature(value).parameters.values()
            words = [p.name for p in parameters if p.default is not p.empty]
        if value in (jd.Dataset, jd.Loader, jd.RecordInput, jd.ArrayWriter, jd.Splits):
            words += [member for member in vars(value) if not member.startswith("_")]
        missing += [f"{name}: {word}" for word in words if not re.search(rf"\b{word}\b", manual)]
    assert missing == []


def anchors_in(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


def test_links_lead_somewhere():
    broken = []
    for page in [*PAGES, ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md"]:
        links = re.findall(r"\]\((?!https?:)([^)#\s]+\.\w+)?(?:#([\w-]+))?\)", page.read_text())
        for name, anchor in links:
            target = page.parent / (name or page.name)
            is_in_site = page.parent == ROOT or not name.startswith("..")
            if not (target.exists() and is_in_site) or (
                anchor and anchor not in anchors_in(target)
            ):
                broken.append((page.name, name, anchor))
    assert broken == []


def test_the_site_and_the_readme_list_every_page():
    pages = sorted(path.relative_to(ROOT / "docs").as_posix() for path in ROOT.glob("docs/**/*.md"))
    assert sorted(re.findall(r"- (\S+\.md)", (ROOT / "mkdocs.yml").read_text())) == pages
    unlisted = [page.name for page in PAGES[1:] if f"docs/{page.name}" not in PAGES[0].read_text()]
    assert unlisted == ["index.md"]
