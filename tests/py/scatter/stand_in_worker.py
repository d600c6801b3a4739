"""Run alone, since PyG looks for torch_scatter once, as it is imported."""

import sys
import warnings

import torch
from backend_checks import check, parameter, profiled

import idxc.scatter

assert "torch_scatter" not in sys.modules
assert idxc.scatter.install() and idxc.scatter.install()

import torch_geometric as pyg  # noqa: E402
import torch_scatter  # noqa: E402
import torch_scatter.composite.softmax  # noqa: E402
from torch_geometric.nn.models.tgn import LastAggregator  # noqa: E402
from torch_scatter.composite.std import scatter_std  # noqa: E402
from torch_scatter.scatter import scatter_sum  # noqa: E402
from torch_scatter.segment_csr import gather_csr  # noqa: E402
from torch_scatter.utils import broadcast  # noqa: E402

assert torch_scatter is idxc.scatter and torch_scatter.__version__ == "2.1.2"
assert torch_scatter.composite.softmax.scatter_softmax is idxc.scatter.scatter_softmax
assert all(map(callable, (torch_scatter.scatter, scatter_std, scatter_sum, gather_csr, broadcast)))
assert pyg.typing.WITH_TORCH_SCATTER and torch.ops.torch_scatter.cuda_version() == -1


def through_the_stand_in(function, *arguments):
    def without(*given):
        pyg.typing.WITH_TORCH_SCATTER = False
        try:
            return function(*given)
        finally:
            pyg.typing.WITH_TORCH_SCATTER = True

    check(function, without, *arguments)
    names = {event.name for event in profiled(lambda: function(*arguments))}
    assert any(name.startswith("idxc::") and "scatter" in name for name in names), names


torch.manual_seed(0)
x, ptr, index = parameter(9, 8), torch.tensor([0, 4, 4, 9]), torch.arange(9) % 3
through_the_stand_in(lambda x: pyg.utils.segment(x, ptr, "mean"), x)
through_the_stand_in(lambda x: pyg.utils.softmax(x, ptr=ptr), x)
through_the_stand_in(lambda x: LastAggregator()(x, index, torch.arange(9), 3), x)
edges = pyg.EdgeIndex(torch.randint(9, (2, 40)), sparse_size=(9, 9)).sort_by("col")[0]
conv = pyg.nn.GATConv(8, 4, heads=2, add_self_loops=False)
through_the_stand_in(lambda x: conv.to(x.dtype)(x, edges), x)


def pooled(x: torch.Tensor, index: torch.Tensor, ptr: torch.Tensor):
    top = torch.ops.torch_scatter.scatter_max(x, index, 0, None, 3)[0]
    return top + torch_scatter.segment_csr(x, ptr, reduce="mean")


def in_torch(x, index, ptr):
    spread = index[:, None].expand_as(x)
    top = x.new_zeros(3, 8).scatter_reduce(0, spread, x, "amax", include_self=False)
    return top + torch.segment_reduce(x, "sum", offsets=ptr) / ptr.diff().clamp(min=1)[:, None]


with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
    check(torch.jit.script(pooled), in_torch, x, index, ptr)
check(torch.compile(pooled, backend="idxc", fullgraph=True), in_torch, x, index, ptr)
