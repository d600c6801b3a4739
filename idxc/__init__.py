"""idxc: a compiler for indexing and its gradients.

What needs torch or xDSL is imported on first use, so that the command line starts quickly.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from idxc.errors import (
    ArgumentError,
    ArtifactError,
    DivisionByZeroError,
    IdxcError,
    IndexRangeError,
    InvalidModuleError,
    ToolchainError,
    UnsupportedError,
)

if TYPE_CHECKING:
    import idxc.distributed as distributed
    import idxc.optim as optim
    import idxc.scatter as scatter
    from idxc.api.explain import explain
    from idxc.api.function import compile
    from idxc.api.jacobian import jacobian
    from idxc.frontend.importer.export import import_fx
    from idxc.library.group_select import group_index_select
    from idxc.runtime.gpu import synchronize
    from idxc.runtime.load import load

__version__ = "0.1.0"
__all__ = [
    "ArgumentError",
    "ArtifactError",
    "DivisionByZeroError",
    "IdxcError",
    "IndexRangeError",
    "InvalidModuleError",
    "ToolchainError",
    "UnsupportedError",
    "compile",
    "distributed",
    "explain",
    "group_index_select",
    "import_fx",
    "jacobian",
    "load",
    "optim",
    "scatter",
    "synchronize",
]

_HOMES = {
    "compile": "idxc.api.function",
    "explain": "idxc.api.explain",
    "group_index_select": "idxc.library.group_select",
    "import_fx": "idxc.frontend.importer.export",
    "jacobian": "idxc.api.jacobian",
    "load": "idxc.runtime.load",
    "synchronize": "idxc.runtime.gpu",
}


def __getattr__(name: str) -> Any:
    if name in ("distributed", "optim", "scatter"):
        return import_module(f"idxc.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'idxc' has no attribute {name!r}")
    return globals().setdefault(name, getattr(import_module(_HOMES[name]), name))


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
