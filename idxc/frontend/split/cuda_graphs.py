"""Whether a graph is to be captured, as `mode="reduce-overhead"` asks."""

from __future__ import annotations

import sys
from collections.abc import Iterable

from torch.fx import Node

from idxc import torch_private as private
from idxc.frontend.options import Options
from idxc.frontend.partition.roles import has_gpu_tensors


def wants_cuda_graphs(nodes: Iterable[Node], options: Options) -> bool:
    """Inductor captures them, so it is then given even a stretch that has nothing to fuse."""
    if not options.inductor and private.PATHS["inductor_config"] not in sys.modules:
        return False
    if not options.inductor.get("triton.cudagraphs", private.inductor_config.triton.cudagraphs):
        return False
    return options.target not in (None, "cpu") or has_gpu_tensors(nodes)
