"""The Python in the README and the docs runs, and their links lead somewhere."""

import ast
import asyncio
import math
import re
import time
from contextlib import contextmanager
from functools import partial
from urllib.parse import urlsplit

import pytest

import asyncpool
from tests import loops
from tests.helpers import ROOT, logged, python, script

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


async def fetch(url, verify=True):
    await asyncio.sleep(1)
    return url


def test_the_readme_is_a_whole_program():
    (source,) = blocks(PAGES[0])
    result = script(source)
    assert result.stdout.splitlines() == [f"page {n}" for n in (*range(1000), 2)]
    assert result.stderr == ""


def test_the_page_on_processes_has_a_whole_program(tmp_path):
    (source,) = blocks(ROOT / "docs" / "processes.md")
    (tmp_path / "main.py").write_text(source)
    result = python(tmp_path / "main.py")
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize(
    "source",
    [
        pytest.param(source, id=f"{page.stem}-{number}")
        for page in PAGES[1:]
        for number, source in enumerate(blocks(page))
        if page.stem not in ("processes", "sql-stores")  # the latter runs beside its server
    ],
)
def test_a_block_runs_and_leaves_no_failure(source, caplog):
    names = {name: getattr(asyncpool, name) for name in asyncpool.__all__}
    names |= {
        x.__name__: x for x in (asyncio, asyncpool, math, time, contextmanager, partial, urlsplit)
    }
    names |= {"fetch": fetch, "urls": [f"https://example.com/{n}" for n in range(9)]}
    coroutine = eval(compile(source, "docs", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names)
    if coroutine is not None:
        with asyncio.Runner(
            loop_factory=None if "in_thread" in source else loops.VirtualLoop
        ) as runner:
            runner.run(coroutine)
    assert not logged(caplog)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links(page):
    for path, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_reference_names_everything_public():
    reference = (ROOT / "docs" / "api.md").read_text()
    assert [name for name in asyncpool.__all__ if not re.search(rf"\b{name}\b", reference)] == []
