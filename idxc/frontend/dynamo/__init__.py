"""The backend of `torch.compile(model, backend="idxc")`."""

from idxc.frontend.dynamo.backend import compile_graph

__all__ = ["compile_graph"]
