"""A call that Dynamo puts in its graph whole. Importing this imports Dynamo."""

from typing import Any

import torch

from idxc.runtime.autograd import IN_GRAPH


def call(key: int, /, *args: Any) -> Any:
    return IN_GRAPH[key](*args)


torch.compiler.allow_in_graph(call)
