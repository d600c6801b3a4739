"""The package's layers, each of which imports only those before it."""

import ast
import subprocess
import sys
from graphlib import TopologicalSorter

from paths import ROOT

PACKAGE = ROOT / "idxc"
LAYERS = [
    *("errors", "limits", "files", "garbage", "torch_private"),
    *("dialects", "targets", "program", "reference", "autodiff", "passes", "codegen"),
    *("source", "pipeline", "runtime", "report", "jit", "frontend", "api", "library"),
    *("scatter", "optim", "distributed", "standalone", "bench", "cli", "__main__"),
]


def imports():
    """Each importing file with a module or package that it names, as paths within idxc."""
    for file in PACKAGE.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom):
                assert not node.level, f"{file} has a relative import"
                names = [f"{node.module}.{alias.name}" for alias in node.names]
            else:
                names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            for top, *parts in (name.split(".") for name in names):
                if top == "idxc" and parts and file != PACKAGE / "__init__.py":
                    yield file.relative_to(PACKAGE).with_suffix("").parts, parts


def test_every_module_and_package_has_a_layer():
    loose = {file.stem for file in PACKAGE.glob("*.py")}
    packages = {file.parent.name for file in PACKAGE.glob("*/__init__.py")}
    assert loose | packages == {"__init__", *LAYERS}
    assert len(loose) <= 9


def test_each_layer_imports_only_earlier_ones():
    for importer, (imported, *_) in imports():
        if imported in LAYERS:
            assert LAYERS.index(imported) <= LAYERS.index(importer[0]), (importer, imported)


def test_no_two_packages_import_each_other():
    graph = {}
    for importer, parts in imports():
        while parts and not PACKAGE.joinpath(*parts).is_dir():
            parts.pop()
        if parts and tuple(parts) != importer[:-1]:
            graph.setdefault(importer[:-1] or importer, set()).add(tuple(parts))
    TopologicalSorter(graph).prepare()


def test_no_files_of_the_front_end_import_each_other():
    graph = {}
    for importer, parts in imports():
        if importer[0] == "frontend":
            graph.setdefault(importer, set()).update({tuple(parts), tuple(parts[:-1])})
    TopologicalSorter(graph).prepare()


def test_a_compiled_folder_loads_without_xdsl():
    folder = ROOT / "tests/saved/folders/2"
    code = f"import sys, idxc; idxc.load({str(folder)!r}); assert 'xdsl' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
