"""Python's `len` and `int` make plain integers, which would fix a size. A model gets others."""

from __future__ import annotations

import ast
import linecache
import sys
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from idxc.frontend.locations import is_framework_file

Scope = dict[str, Any]  # a module's globals


@contextmanager
def _shadowing(name: str, value: Any, scopes: Iterable[Scope]) -> Iterator[None]:
    shadowed = {id(scope): scope for scope in scopes if name not in scope}
    for scope in shadowed.values():
        scope[name] = value
    try:
        yield
    finally:
        for scope in shadowed.values():
            del scope[name]


def _len(sized: Any) -> Any:
    return sized.shape[0] if isinstance(sized, torch.Tensor) and sized.dim() else len(sized)


def symbolic_len(functions: Iterable[Any]) -> AbstractContextManager[None]:
    """For the modules of these functions, and the rest of their packages."""
    own = [f for f in functions if hasattr(f, "__code__")]
    scopes = [f.__globals__ for f in own if not is_framework_file(f.__code__.co_filename)]
    packages = {str(scope.get("__name__")).partition(".")[0] for scope in scopes}
    packages -= {"torch", "idxc"}
    loaded = [*sys.modules.items()]
    scopes += [vars(m) for name, m in loaded if m and name.partition(".")[0] in packages]
    return _shadowing("len", _len, scopes)


class _IntType(type):
    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, int | torch.SymInt)

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        match args:
            case [torch.Tensor(dtype=torch.int64 | torch.int32) as tensor]:
                return tensor.item()
            case [torch.SymInt() as number]:
                return number
        return int(*args, **kwargs)


class _Int(metaclass=_IntType):
    pass


def can_replace_int(scope: Scope) -> bool:
    """Whether the module only calls it, tests for it, or names it in annotations."""
    source = "".join(linecache.getlines(scope.get("__file__") or "", scope))
    nodes, harmless = [*ast.walk(ast.parse(source))], list[ast.AST]()
    for node in nodes:
        if isinstance(node, ast.Call):
            is_test = isinstance(node.func, ast.Name) and node.func.id == "isinstance"
            harmless += ast.walk(node.args[-1]) if is_test else [node.func]
        for field in ("annotation", "returns"):
            harmless += ast.walk(hint) if (hint := getattr(node, field, None)) else ()
    uses = {node for node in nodes if isinstance(node, ast.Name) and node.id == "int"}
    return bool(uses) and uses.issubset(harmless)


def symbolic_int(scopes: Iterable[Scope]) -> AbstractContextManager[None]:
    return _shadowing("int", _Int, scopes)
