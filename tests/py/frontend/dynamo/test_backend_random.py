"""Random programs that interleave indexing with dense ops, to try every way of cutting a graph."""

import random

import pytest
import torch
from backend_checks import check, compiled, fresh_dynamo, parameter  # noqa: F401

WIDTH = 4


def spread(i, like):
    return i.view(-1, 1).expand_as(like)


# Each makes a value for each node ("n") or edge ("e") from two of either, an index and a matrix.
STEPS = [
    ("e", lambda n, m, e, f, i, w: n[i]),
    ("e", lambda n, m, e, f, i, w: n.index_select(0, i) * e),
    ("e", lambda n, m, e, f, i, w: n.t()[:, i].t()),
    ("e", lambda n, m, e, f, i, w: n.gather(0, spread(i, e))),
    ("e", lambda n, m, e, f, i, w: (e - f).tanh()),
    ("e", lambda n, m, e, f, i, w: e * f.sum(-1, keepdim=True).sigmoid()),
    ("e", lambda n, m, e, f, i, w: torch.cat([e[:, 2:], f[:, :2]], 1)),
    ("e", lambda n, m, e, f, i, w: torch.cat(e.split(2, 1)[::-1], 1)),
    ("e", lambda n, m, e, f, i, w: e @ w),
    ("e", lambda n, m, e, f, i, w: e.softmax(-1) + torch.ones_like(f)),
    ("e", lambda n, m, e, f, i, w: e.view(-1, WIDTH).detach() + f),
    ("e", lambda n, m, e, f, i, w: (e[:, None] @ (n[:, :, None] * w)[i]).squeeze(1).tanh()),
    ("n", lambda n, m, e, f, i, w: n.index_add(0, i, e)),
    ("n", lambda n, m, e, f, i, w: e.new_zeros(n.shape).scatter_add(0, spread(i, e), e * f)),
    ("n", lambda n, m, e, f, i, w: (n * 1).index_put_((i,), e, accumulate=True)),
    ("n", lambda n, m, e, f, i, w: (n + m).sin()),
    ("n", lambda n, m, e, f, i, w: n @ w),
    ("n", lambda n, m, e, f, i, w: n.cumsum(0) / n.size(0)),
    ("n", lambda n, m, e, f, i, w: n * e.mean(0)),
    ("n", lambda n, m, e, f, i, w: n.t().contiguous().t()),
]


def random_program(seed):
    chooser = random.Random(seed)
    script = [
        (chooser.randrange(len(STEPS)), [chooser.choice((1, 1, 2, 3, 5)) for _ in range(5)])
        for _ in range(chooser.randint(4, 14))
    ]

    def program(nodes, edges, w, source, target):
        values = {"n": [nodes.sin()], "e": [nodes[source] + edges]}
        for number, ages in script:
            kind, make = STEPS[number]
            operands = [values[k][-a % len(values[k])] for k, a in zip("nnee", ages, strict=False)]
            values[kind].append(make(*operands, source if ages[4] == 1 else target, w))
        return values["n"][-1], values["e"][-1], values["e"][len(values["e"]) // 2].t()

    return program


@pytest.mark.parametrize(
    "seed", [pytest.param(s, marks=pytest.mark.long if s > 1 else ()) for s in range(60)]
)
@pytest.mark.ci
def test_random_program(seed):
    program = random_program(seed)
    ours = compiled(program, dynamic=seed % 3 == 0)
    shapes = (5, WIDTH), (11, WIDTH), (WIDTH, WIDTH)
    args = [parameter(*shape, dtype=torch.float64) for shape in shapes]
    args += [torch.randint(5, (11,)) for _ in range(2)]
    found = check(ours, program, *args, tolerance=1e-8)
    assert [t.stride() for t in found[:3]] == [t.stride() for t in program(*args)]
