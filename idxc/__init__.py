"""idxc: a compiler for indexing and its gradients."""

from idxc.errors import IdxcError

__version__ = "0.1.0"
__all__ = ["IdxcError"]
