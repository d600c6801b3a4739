"""What is asked of the importer, op by op, and the shape of the IR."""

import re
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from importing import Interpreted, assert_same_as_eager, whole_trace
from paths import ROOT

import idxc
from idxc.frontend.partition import carve
from idxc.frontend.rules.registry import RULES, OpClass

IDS = torch.tensor([3, 0, 3, 1, 1, 4, 0])


def floats(*shape, dtype=torch.float64):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, generator=generator).to(dtype).requires_grad_()


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, i: x.new_zeros(x.shape).scatter_reduce(0, i[:, None].expand(-1, 6), x[i], "amax"),
        lambda x, i: torch.cat([x.t()[:, i], x[1:].t()], 1)[1::2].flip(0),
        lambda x, i: torch.einsum("ab,ecb->cea", x.view(-1, 3), x[i].view(-1, 2, 3)),
        lambda x, i: F.embedding_bag(i, x, torch.arange(3) // 2 * 2, mode="max", padding_idx=1),
        lambda x, i: F.embedding_bag(i[1:].view(-1, 2), x, mode="mean"),
        lambda x, i: F.layer_norm(F.embedding(i, x, padding_idx=0), [6]).softmax(0),
    ],
)
def test_each_op_imports_alone(fn, monkeypatch):
    """So that every value, with its strides, crosses a function's edge."""

    def one_at_a_time(self, node, enqueue=carve._Carver._enqueue):
        enqueue(self, node)
        if not any(user in self.enqueued for user in node.all_input_nodes if user not in self.made):
            self._flush()

    monkeypatch.setattr(carve._Carver, "_enqueue", one_at_a_time)
    monkeypatch.setattr(carve._Carver, "_enqueue_ready_consumers", lambda self: None)
    monkeypatch.setattr("idxc.frontend.partition.ownership.MAX_RECOMPUTED_DEPTH", 0)
    traced = Interpreted(fn)
    assert_same_as_eager(fn, floats(5, 6), IDS, compiled=traced)
    assert len(traced.traces[0].carved.regions) > ("mean" not in fn.__code__.co_consts)


def test_strides_say_what_an_input_is():
    x, index = torch.rand(3, 5).t(), IDS[:, None].expand(7, 3)
    traced = Interpreted(lambda x, i: (x.gather(0, i), x * 2))
    torch.testing.assert_close(traced(x, index), traced.fn(x, index), check_stride=True)
    (region,) = traced.traces[0].carved.regions
    assert "iota" not in str(region.module.function)
    assert next(iter(region.imported.tensors.values())) == (1, 0)


def test_a_size_that_depends_on_data_may_be_zero():
    def fn(x, mask):
        return torch.cat([x[mask], x]).flip(0)[2:]

    x, compiled = torch.rand(5, 3), idxc.compile(fn, pure=True)
    for count in (0, 1, 4):
        assert torch.equal(compiled(x, torch.arange(5) < count), fn(x, torch.arange(5) < count))
    (trace,) = compiled.traces
    assert len(trace.carved.regions) == 1


def ops_of(fn, *args):
    (region,) = whole_trace(fn, args).carved.regions
    return [op for op in region.module.function.body.block.ops if op.name != "func.return"]


def names_of(fn, *args):
    return Counter(op.name.removeprefix("idx.") for op in ops_of(fn, *args))


def test_an_expanded_index_is_a_row_index_whatever_came_between():
    def fn(x, i):
        return x.take_along_dim(i.int()[None, :, None].expand(4, -1, 3).clone().long(), 1)

    [gather] = [op for op in ops_of(fn, floats(4, 5, 3), IDS) if op.name == "idx.gather"]
    assert [len(index.type.get_shape()) for index in gather.indices] == [1]
    assert gather.axis == 1 and re.fullmatch(r"aten.gather at \w+.py:\d+", gather.origin)


def test_rows_are_counted_once_and_only_where_needed():
    def reduce(name):
        return lambda x, i: x[:5].scatter_reduce(
            0, i[:, None].expand_as(x), x, name, include_self=False
        )

    scatters = [op for op in ops_of(reduce("amax"), floats(7, 3), IDS) if "scatter" in op.name]
    assert [len(op.shape) for op in scatters] == [2, 1]

    def into_zeros(x, i):
        return x.new_zeros(5).scatter_reduce(0, i, x, "sum", include_self=False)

    assert names_of(into_zeros, floats(7), IDS) == {"constant": 1, "scatter_add": 1}


def test_equal_bags_are_a_dense_sum():
    names = names_of(
        lambda w, i: F.embedding_bag(i, w, mode="sum"), floats(5, 3), IDS[1:].view(3, 2)
    )
    assert names.keys() - {"reshape"} == {"gather", "sum"}


def test_an_update_of_a_slice_is_one_write():
    def fn(x, v):
        x[:, 1:3] += v

    assert names_of(fn, floats(5, 4), floats(5, 2)) == {"slice": 1, "add": 1, "update_slice": 1}


@pytest.mark.parametrize(
    "fn, wraps",
    [
        (lambda x, i: x[i], True),
        (lambda x, i: x.index_put((i,), x[:1], accumulate=True), True),
        (lambda x, i: x.index_fill(0, i, 2), True),
        (lambda x, i: x.take(i), True),
        (lambda x, i: x.put(i, x[:1]), True),
        (lambda x, i: x.index_select(0, i), False),
        (lambda x, i: x.gather(0, i), False),
        (lambda x, i: x.index_add(0, i, x[:1]), False),
        (lambda x, i: x.index_copy(0, i, x[:1]), False),
        (lambda x, i: x.index_reduce(0, i, x[:1], "amax"), False),
        (lambda x, i: x.scatter(0, i, 2), False),
        (lambda x, i: F.embedding(i, x[:, None]), False),
        (lambda x, i: F.embedding_bag(i[None], x[:, None]), False),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_negative_index_wraps_where_torch_wraps_it(fn, wraps):
    x, index, traced = torch.rand(4), torch.tensor([-1]), Interpreted(fn)
    if wraps:
        torch.testing.assert_close(traced(x, index), fn(x, index))
    else:
        with pytest.raises((IndexError, RuntimeError)):
            fn(x, index)
    with pytest.raises(idxc.IndexRangeError, match=r"aten\.\w+ at test_import_graphs.py"):
        traced(x, index - 4 * wraps)


@pytest.mark.parametrize(
    "fn",
    [
        lambda v, i: v.new_zeros(1).index_reduce(0, i, v, "mean", include_self=False),
        lambda v, i: v.new_zeros(1).index_add(0, i, v, alpha=0.3),
        lambda v, i: F.embedding_bag(i[None], v[:1, None] * 1, mode="mean"),
        lambda v, i: torch.segment_reduce(v, "mean", lengths=i[:1] + len(i)),
        lambda v, i: (v.mean(), v.cumsum(0), v.softmax(0), v * 0.3, F.gelu(v)),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_half_type_is_rounded_once(fn):
    values, index = (torch.arange(1500) % 7 + 1).bfloat16(), torch.zeros(1500, dtype=torch.long)
    exact = torch.utils._pytree.tree_map(torch.Tensor.bfloat16, fn(values.double(), index))
    torch.testing.assert_close(Interpreted(fn)(values, index), exact, rtol=0, atol=0)


@pytest.mark.parametrize("length", [0, 1, 64, 65, 5000])
def test_repeat_interleave_with_a_known_size(length):
    repeats = torch.arange(length) % 3
    like = torch.empty(int(repeats.sum()))
    assert_same_as_eager(
        lambda x, r, e: x.repeat_interleave(r, 0, output_size=len(e)),
        floats(length, 2),
        repeats,
        like,
    )


@pytest.mark.parametrize("name", ["sum", "mean", "max", "prod"])
def test_offsets_need_not_cover_the_axis(name):
    def fn(x, offsets):
        return torch.segment_reduce(x, name, offsets=offsets, initial=0.5, unsafe=True)

    assert_same_as_eager(fn, floats(7, 2), torch.tensor([1, 3, 3, 6]))
    with pytest.raises(idxc.IdxcError):
        Interpreted(fn)(floats(7, 2), torch.tensor([0, 4, 3, 7]))


def test_promotion_and_corner_values():
    def fn(small, half, wide, flags):
        kinks = torch.cat([half.double() * 0, wide[None]])
        return (
            (
                small + 250,
                small - 9,
                small / 2,
                small > 2.5,
                small * wide,
                small // -2,
                flags + flags,
            ),
            (
                half == 0.1,
                half < wide,
                half * wide.detach(),
                torch.where(flags, small, 0.5),
                flags.sum(),
            ),
            (
                F.relu(wide * 0),
                (wide * 0).clamp(0, 1),
                kinks.norm(),
                torch.atan2(kinks, -kinks - 1),
            ),
        )

    small, half = torch.tensor([3, 7], dtype=torch.int8), torch.tensor([0.1, 2]).bfloat16()
    assert_same_as_eager(fn, small, half, floats(), torch.tensor([True, False]))


def test_the_manual_lists_exactly_the_supported_ops():
    page = (ROOT / "docs" / "ops.md").read_text()
    listed = {}
    for row in re.findall(r"^\| (\w[\w ]*) \| (`.*`) \|$", page.partition("## Supported")[2], re.M):
        listed.setdefault(OpClass(row[0]), set()).update(re.findall(r"`(\w+)`", row[1]))
    supported = {}
    for op, rule in RULES.items():
        if op.namespace == "aten":
            supported.setdefault(rule.kind, set()).add(op.overloadpacket.__name__)
    assert listed == supported
