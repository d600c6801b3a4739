"""The manual's examples run.

A page's `python` blocks run in order, in one namespace. Its `mlir` blocks are whole modules. In its
`sh` blocks, each line that starts with `idxc` runs, up to any pipe. A block is left out if the line
before it is `<!-- not run -->`.
"""

import re
import shlex
import shutil
import sys
import types

import pytest
from paths import ROOT

from idxc.cli import main
from idxc.dialects.context import Idx, Sched
from idxc.pipeline import PASSES
from idxc.source import parse_module

PAGES = [*ROOT.glob("README.md"), *sorted(ROOT.glob("docs/**/*.md"))]
_BLOCK = re.compile(r"(?ms)^(<!-- not run -->\n)?```(\w*)\n(.*?)^```$")


def examples_of(page):
    text = page.read_text()
    for match in _BLOCK.finditer(text):
        if not match[1] and match[2] in ("python", "mlir", "sh"):
            # The blank lines make an error's line number the page's.
            yield match[2], "\n" * text.count("\n", 0, match.start(3)) + match[3]


def run_command(line):
    words = shlex.split(re.split(r" [|>] ", line)[0], comments=True)[1:]
    try:
        return main(words)
    except SystemExit as stop:  # --help and --version
        return stop.code


@pytest.mark.parametrize("page", [p for p in PAGES if any(examples_of(p))], ids=lambda p: p.name)
def test_the_examples_run(page, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    # Dynamo imports a function's module by name, and would otherwise leave the function to torch.
    module = types.ModuleType(f"example_{page.stem}")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    for language, code in examples_of(page):
        if language == "python":
            exec(compile(code, str(page), "exec"), vars(module))
        elif language == "mlir":
            parse_module(code, str(page))
        else:
            for line in re.findall(r"(?m)^idxc .*", code.replace("\\\n", " ")):
                assert run_command(line) == 0, line


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    prose = re.sub(r"`[^`\n]*`", "", _BLOCK.sub("", page.read_text()))
    for link, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", prose):
        linked = page.parent / link if link else page
        assert linked.exists(), link
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", linked.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings], link


def test_the_manual_names_every_pass_in_order_and_every_variable():
    table = (ROOT / "docs/internals/passes.md").read_text().partition("\n## ")[0]
    assert re.findall(r"(?m)^\| `([a-z-]+)` \|", table) == [*PASSES]
    code = "".join(path.read_text() for path in ROOT.glob("idxc/**/*.py"))
    manual = (ROOT / "docs/cli.md").read_text()
    assert [name for name in re.findall(r'"(IDXC_\w+)"', code) if f"`{name}`" not in manual] == []


def test_the_page_on_schedules_has_every_op():
    page = (ROOT / "docs/internals/schedules.md").read_text()
    names = [op.name.removeprefix("sched.") for op in Sched.operations]
    assert [name for name in names if not re.search(rf"`(sched\.)?{name}`", page)] == []


def test_the_dialect_reference_has_every_op():
    reference = (ROOT / "docs/dialect.md").read_text()
    names = [op.name.removeprefix("idx.") for op in Idx.operations]
    assert [name for name in names if not re.search(rf"`(idx\.)?{name}[` ]", reference)] == []
