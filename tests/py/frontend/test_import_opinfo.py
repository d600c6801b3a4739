"""Torch's OpInfo samples and error inputs, forward and backward.

All the samples of indexing ops and batched GEMMs go through the importer and the interpreter, and
a seeded few through real kernels. The `long` tests run everything by every way in.
"""

import random
from functools import partial

import pytest
import torch
from importing import Interpreted, copy_inputs, with_gradients
from opinfo_ops import DENSE, INDEXING, error_inputs, infos, label, samples
from torch.utils._pytree import tree_leaves, tree_map_only

import idxc
from idxc.api import pure
from idxc.runtime.arguments import overlap

F64, BF16 = torch.float64, torch.bfloat16
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def has_mask(args):
    return any(torch.is_tensor(a) and a.dtype == torch.bool for a in tree_leaves(args[1:]))


# Samples in which a size depends on data. Under the backend torch reads it.
LEFT_TO_TORCH = {
    "__getitem__": lambda args, kwargs: has_mask(args),
    "repeat_interleave": lambda args, kwargs: (
        torch.is_tensor(kwargs["repeats"]) and "output_size" not in kwargs
    ),
    "narrow": lambda args, kwargs: torch.is_tensor(args[2]),
    "index_put": lambda args, kwargs: has_mask(args),
}
# Samples for which torch's backward uses an op that has no rule: unique and cumprod.
NO_ATEN_BACKWARD = {
    "index_fill": lambda args, kwargs: torch.is_tensor(args[3]),
    "prod": lambda args, kwargs: True,
}


def holds(table, info, sample):
    return info.name in table and table[info.name](*sample)


def step(op, args, kwargs):
    return with_gradients(op(*args, **kwargs), (args, kwargs))


def by_aten_backward(op, args, kwargs):
    """Autograd runs inside the trace, so that torch's backward ops are imported too."""
    return Interpreted(partial(step, op))(args, kwargs)


def by_interpreter(op, args, kwargs):
    return step(Interpreted(op), args, kwargs)


def by_compile(op, args, kwargs):
    return step(idxc.compile(op), args, kwargs)


def by_backend(op, args, kwargs, strict=True):
    torch._dynamo.reset()
    # Importing PyG replaces these two with stricter ones, and Dynamo may then know only those.
    if op.__name__ in ("index_select", "select"):
        op = getattr(torch.ops.aten, op.__name__)
    options = {"strict": strict, "rest": "eager"}
    compiled = torch.compile(
        lambda *a, **k: op(*a, **k), backend="idxc", options=options, fullgraph=True
    )
    return step(compiled, args, kwargs)


def check(way, info, dtype, count=None):
    """Against eager in float64, on inputs that `dtype` holds. Returns how many samples ran."""
    chosen = samples(info, dtype)
    if way is by_aten_backward:
        chosen = [sample for sample in chosen if not holds(NO_ATEN_BACKWARD, info, sample)]
    if count is not None and count < len(chosen):
        chosen = random.Random(info.full_name + way.__name__).sample(chosen, count)
    for sample in chosen:
        torch.manual_seed(0)
        expected = step(info.op, *copy_inputs(sample, F64))
        torch.manual_seed(0)
        # The backend leaves such sizes to torch, and says so, which `strict` makes an error.
        is_left = way is by_backend and holds(LEFT_TO_TORCH, info, sample)
        actual = way(info.op, *copy_inputs(sample), **({"strict": False} if is_left else {}))
        described = tree_map_only(torch.Tensor, lambda t: f"{t.dtype}{list(t.shape)}", sample)
        for got, wanted in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
            tolerance = {}
            if dtype in (BF16, torch.float32) and wanted.dtype == F64:
                scale = wanted.detach().nan_to_num(0, 0, 0).abs().max() if wanted.numel() else 0
                relative = 2e-2 if dtype == BF16 else 1e-5
                tolerance = {"rtol": relative, "atol": relative * float(scale)}
                wanted = wanted.to(dtype)
            torch.testing.assert_close(
                got, wanted, equal_nan=True, msg=lambda m, d=described: f"{d}: {m}", **tolerance
            )
    return len(chosen)


indexing = pytest.mark.parametrize("info", infos(INDEXING), ids=label)
dense = pytest.mark.parametrize("info", infos(DENSE), ids=label)


@indexing
@pytest.mark.ci
def test_every_sample_imports_with_its_backward(info, monkeypatch):
    # Symbolic sizes make tracing several times slower. The other tests have them.
    monkeypatch.setattr(pure, "row_policy", lambda *_: pure.static_policy)
    assert check(by_aten_backward, info, F64)


@indexing
@pytest.mark.ci
def test_other_dtypes_and_the_dialects_own_gradient(info):
    assert sum(check(by_interpreter, info, t, 1) for t in (F64, BF16, torch.int32, torch.bool))


@pytest.mark.parametrize("info", {i.name: i for i in infos(INDEXING)}.values(), ids=label)
@pytest.mark.parametrize("way", [by_compile, by_backend])
@pytest.mark.ci
def test_a_sample_in_real_kernels(info, way):
    assert check(way, info, torch.float32, 1)


def first_dtype(info):
    return F64 if info.supports_dtype(F64, "cpu") else torch.int64


@pytest.mark.parametrize("info", infos(DENSE)[::3], ids=label)
@pytest.mark.ci
def test_samples_of_a_dense_op(info):
    dtype = first_dtype(info)
    assert check(by_aten_backward, info, dtype, 1) or check(by_interpreter, info, dtype, 1)


@pytest.mark.parametrize("info", [i for i in infos(INDEXING) if error_inputs(i)], ids=label)
def test_error_inputs_are_refused(info):
    for args, kwargs in error_inputs(info):
        with pytest.raises(idxc.IdxcError):
            Interpreted(info.op)(*args, **kwargs)


@pytest.mark.long
@pytest.mark.parametrize("info", [i for i in infos(INDEXING) if error_inputs(i)], ids=label)
@pytest.mark.parametrize("way", [by_compile, by_backend])
def test_error_inputs_in_real_kernels(info, way, record_property):
    for args, kwargs in error_inputs(info):
        is_aliased = info.name == "take" and any(overlap(kwargs["out"], a) for a in args)
        if way is by_backend and is_aliased:
            continue  # torch makes this a sound copy into `out` before any backend sees it
        with pytest.raises((idxc.IdxcError, RuntimeError, IndexError, AssertionError)):
            way(info.op, args, kwargs)
    record_property("samples", len(error_inputs(info)))


@pytest.mark.long
@indexing
@pytest.mark.parametrize("way", [by_compile, by_backend])
def test_every_sample_in_real_kernels(info, way, record_property):
    record_property("samples", check(way, info, torch.float32))


@pytest.mark.long
@indexing
def test_every_sample_in_every_dtype(info, record_property):
    count = sum(check(by_interpreter, info, t) for t in (F64, BF16, torch.int32, torch.bool))
    record_property("samples", count + check(by_aten_backward, info, F64))


@pytest.mark.long
@dense
@pytest.mark.parametrize("way", [by_aten_backward, by_interpreter])
def test_every_sample_of_a_dense_op(info, way, record_property):
    record_property("samples", check(way, info, first_dtype(info)))
