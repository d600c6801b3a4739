"""The backend of `torch.compile(model, backend="idxc")`."""

from idxc.backend.compilation import compile_graph

__all__ = ["compile_graph"]
