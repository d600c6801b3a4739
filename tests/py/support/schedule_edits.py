"""Random edits of a `sched.kernel`. Each changes the kernel in place, and says what it did."""

from xdsl.dialects.builtin import i64
from xdsl.ir import Block, Region

from idxc.dialects import schedule as sched
from idxc.dialects.base import fields_of
from idxc.dialects.choices import choices_of

CONDITIONS = fields_of(sched.IfOp)["condition"].choices
NUMBERS = (0, 1, 2, 3, 4, 8, 16, 32, 64, 256)
# The fields before `with` that shape the loops.
SHAPES = ("chunk", "tile", "along", "merged", "long", "final", "padded", "steps", "start", "stop")


def _ops(kernel):
    return [op for op in kernel.walk() if op is not kernel]


def _pick(random, kernel):
    """Mostly a loop or an effect, since moving a pure scalar rarely matters."""
    ops = _ops(kernel)
    weights = [1 if op.results and not isinstance(op, sched.AccumulatorOp) else 5 for op in ops]
    return random.choices(ops, weights)[0]


def _erase(op):
    """With all that is computed from it."""
    for result in op.results:
        while result.first_use:
            _erase(result.first_use.operation)
    op.detach()
    op.drop_all_references()


def duplicate(random, kernel):
    op = _pick(random, kernel)
    op.parent.insert_op_after(op.clone(), op)
    return f"duplicate {op.name}"


def drop(random, kernel):
    _erase(op := _pick(random, kernel))
    return f"drop {op.name}"


def swap(random, kernel):
    op = _pick(random, kernel)
    if other := op.prev_op:
        op.detach()
        other.parent.insert_op_before(op, other)
    return f"move {op.name} up"


def renest(random, kernel):
    """Out of its loop, into a neighbour's, or in place of its own loop."""
    op = _pick(random, kernel)
    scope, how = op.parent_op(), random.choice(["before", "after", "into", "unwrap"])
    blocks = [region.block for each in op.parent.ops if each is not op for region in each.regions]
    if how == "into" and blocks:
        op.detach()
        random.choice(blocks).add_op(op)
    elif how == "unwrap" and scope is not kernel and not scope.body.args:
        for inner in list(op.parent.ops):
            inner.detach()
            scope.parent.insert_op_before(inner, scope)
        _erase(scope)
    elif scope is not kernel:
        op.detach()
        (scope.parent.insert_op_before if how == "before" else scope.parent.insert_op_after)(
            op, scope
        )
    return f"re-nest {op.name} ({how})"


def wrap(random, kernel):
    """An op and some that follow it, in a new test or loop."""
    ops, axis = [_pick(random, kernel)], random.randrange(max(len(kernel.roles), 1))
    while ops[-1].next_op and (ops[-1].results or random.random() < 0.5):
        ops.append(ops[-1].next_op)
    kind, fields = random.choice(
        [
            *((sched.IfOp, {"condition": condition}) for condition in CONDITIONS * 2),
            (sched.ForOp, {"axes": (axis,)}),
            (sched.ParallelOp, {"axes": ()}),
            (sched.TilesOp, {"tile": 2, "along": axis}),
            (sched.PieceOp, {"start": 0, "stop": 2, "along": axis}),
            (sched.ChunksOp, {}),
        ]
    )
    scope = kind.around(Block(arg_types=[i64] * len(fields.get("axes", ()))), **fields)
    ops[0].parent.insert_op_before(scope, ops[0])
    blocks = [scope.body]
    if kind is sched.IfOp and random.random() < 0.5:
        scope.add_region(Region(Block()))
        blocks = random.choice([[scope.otherwise.block], [scope.body, scope.otherwise.block]])
    for op in ops:
        op.detach()
    for block in blocks[1:]:
        copies = {}
        block.add_ops([op.clone(copies) for op in ops])
    blocks[0].add_ops(ops)
    return f"wrap {ops[0].name} in {kind.name} {fields}"


def add_branch(random, kernel):
    """One branch of a test again, under any condition."""
    tests = list(sched.inside(kernel, sched.IfOp))
    if not tests:
        return wrap(random, kernel)
    test = random.choice(tests)
    condition = random.choice([test.condition, *CONDITIONS])
    copy, copies = sched.IfOp.around(Block(), condition=condition), {}
    copy.body.add_ops([op.clone(copies) for op in test.body.ops])
    random.choice([test.parent.insert_op_before, test.parent.insert_op_after])(copy, test)
    return f"repeat a branch under `if {condition}`"


def change_condition(random, kernel):
    tests = list(sched.inside(kernel, sched.IfOp))
    if not tests:
        return wrap(random, kernel)
    test = random.choice(tests)
    old, test.condition = test.condition, random.choice(CONDITIONS)
    if test.otherwise and random.random() < 0.5:
        test.regions = test.regions[::-1]
    return f"`if {old}` to `if {test.condition}`"


def _changed(random, field, value):
    if isinstance(value, bool):
        return not value
    if isinstance(value, tuple):
        items = list(value)
        how = random.choice(["change", "change", "add", "drop"]) if items else "add"
        if how != "add":
            old = items.pop(place := random.randrange(len(items)))
        if how == "change":
            items.insert(place, random.choice([old * 2, old // 2, old + 1]))
        return (*items, *[random.randrange(4)] * (how == "add"))
    return random.choice([value * 2, value // 2, field.default or 0, random.choice(NUMBERS)])


def change_choice(random, kernel):
    """In one op, or in all of its kind, since two stages must often agree."""
    options = [
        (op, name)
        for op in kernel.walk()
        for name in dict.fromkeys([*choices_of(type(op)), *SHAPES])
        if name in fields_of(type(op))
    ]
    weights = [8 if name in op.properties else 1 for op, name in options]
    op, name = random.choices(options, weights)[0]
    value = _changed(random, fields_of(type(op))[name], getattr(op, name))
    alike = list(sched.inside(kernel, type(op))) if random.random() < 0.6 else [op]
    for each in alike:
        setattr(each, name, value)
    return f"{name} = {value} in {len(alike)} {op.name}"


EDITS = (duplicate, drop, swap, renest, wrap, wrap, add_branch, change_condition)
EDITS += (change_choice,) * 4


def edit(random, kernel):
    """One edit, or sometimes two."""
    done = [random.choice(EDITS)(random, kernel)]
    if random.random() < 0.3 and _ops(kernel):
        done.append(random.choice(EDITS)(random, kernel))
    return ", then ".join(done)
