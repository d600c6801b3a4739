"""Whether a graph is to be captured, as `mode="reduce-overhead"` asks."""

from __future__ import annotations

import sys
from collections.abc import Iterable

from torch.fx import Node

from idxc import torch_private as private
from idxc.frontend.options import Options
from idxc.frontend.partition.roles import has_gpu_tensors


def asks_for_cuda_graphs(options: Options) -> bool:
    if not options.inductor and private.PATHS["inductor_config"] not in sys.modules:
        return False
    default = private.inductor_config.triton.cudagraphs
    return bool(options.inductor.get("triton.cudagraphs", default))


def wants_cuda_graphs(nodes: Iterable[Node], options: Options) -> bool:
    """Inductor captures them, so it is then given even a stretch that has nothing to fuse."""
    if not asks_for_cuda_graphs(options):
        return False
    return options.target not in (None, "cpu") or has_gpu_tensors(nodes)
