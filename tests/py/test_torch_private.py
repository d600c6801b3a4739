"""Each private name of torch's does what idxc takes it to do, and is used from one package only."""

import ast
import inspect
import re
import weakref
from pathlib import Path

import pytest
import sympy
import torch
from backend_checks import fresh_dynamo  # noqa: F401
from torch.autograd import forward_ad, grad
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch_geometric import Index

import idxc
from idxc import torch_private as private

aten, ROOT = torch.ops.aten, Path(idxc.__file__).parent


class Seeing(private.TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return op(*args, **(kwargs or {}))


def leaf():
    return torch.ones(2, requires_grad=True)


def in_backward(ask, run):
    class Asking(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)
        backward = staticmethod(lambda ctx, g: found.append(ask(x)) or g)

    found, x = [], leaf() * 2
    run(Asking.apply(x).sum(), x)
    return found[0]


def test_options_and_logs():
    assert "max_autotune" in private.inductor_options()
    with pytest.raises(RuntimeError, match="type"):
        private.InductorWrapper(None, {"max_autotune": "yes"}, None)
    taken = inspect.signature(private.log_for_trace).parameters
    assert [*taken][:2] == ["name", "metadata_fn"] and "payload_fn" in taken


def test_paths_of_leaves():
    ((path, value),) = private.tree_leaves_with_path({"args": [7]})
    assert value == 7 and "".join(map(str, path)) == "['args'][0]"


def test_a_question_about_data_can_be_answered():
    number = (env := ShapeEnv()).create_unbacked_symint()
    with pytest.raises(Exception, match="data-dependent"):
        private.evaluator_of(env)((number > 3).node.expr)
    with private.evaluating_with(env, lambda *_, **__: sympy.true):
        assert number > 3
    assert "_evaluate_expr" not in vars(env)


def contracted(x):
    return torch.tensordot(x, x, ([0], [0]))


def test_a_branch_that_is_never_taken_is_dropped():
    script = torch.jit.script(contracted)
    assert "prim::If" in str(script.inlined_graph)
    assert "prim::If" not in str(private.live_graph(script))


def test_hooks_are_seen():
    module = torch.nn.ReLU()
    assert not private.has_hooks(module)
    module.register_full_backward_hook(print)
    assert private.has_hooks(module)


def test_compiling():
    with private.compiling():
        assert torch.compiler.is_compiling()
    assert not torch.compiler.is_compiling()


def test_modes():
    with Seeing() as mode:
        assert private.dispatch_mode_count() == 1 and private.top_dispatch_mode() is mode
        for without in (private.without_top_mode, private.without_modes):
            with without():
                assert private.dispatch_mode_count() == 0
    with torch.device("meta"):
        assert private.has_function_mode()
        with private.without_overrides():
            assert torch.empty(0).is_cpu
    with torch.autocast("cpu"):
        assert private.has_autocast()
        with private.without_autocast():
            assert (torch.eye(2) @ torch.eye(2)).dtype is torch.float32
    assert not (private.has_autocast() or private.has_function_mode() or private.is_traced())
    assert private.is_deterministic() is torch.are_deterministic_algorithms_enabled()


def test_autograd():
    with private.below_autograd():
        assert not (leaf() * 2).requires_grad
    whole, named = lambda y, x: y.backward(), grad
    assert private.backward_pass_id() == -1
    assert in_backward(lambda y: private.backward_pass_id(), whole) >= 0
    assert in_backward(lambda y: private.uses_all_gradients(), whole)
    assert not in_backward(lambda y: private.uses_all_gradients(), named)
    assert in_backward(lambda y: private.will_execute(y.grad_fn), whole)
    assert not in_backward(lambda y: private.keeps_graph(), whole)
    assert in_backward(lambda y: private.keeps_graph(), lambda y, x: y.backward(retain_graph=True))
    with private.allow_forward_mode(False):
        assert not private.is_forward_mode_allowed()
    with torch.autograd.graph.saved_tensors_hooks(pytest.fail, pytest.fail):
        assert private.suspend_saved_hooks(True) is False
        leaf().exp()
        private.suspend_saved_hooks(False)


def test_what_autograd_holds():
    x = leaf() * 2
    y = x[torch.tensor([1])].exp()
    assert not private.is_shared(x) and private.is_shared(y)
    y.add_(1)
    exponential = y.grad_fn.next_functions[0][0]
    assert [t.data_ptr() for t in private.saved_by(exponential)] == [y.data_ptr()]
    assert [t.tolist() for t in private.saved_by(exponential.next_functions[0][0])] == [[1]]
    (rows := x[torch.tensor([1])]).backward(torch.ones(1))
    assert private.saved_by(rows.grad_fn) == []
    assert not private.hooks_of(x)
    x.register_hook(print)
    assert private.hooks_of(x)
    private.copy_each(copies := [torch.empty(2), torch.empty(1)], [x.detach(), y.detach()])
    assert copies[0].tolist() == [2, 2] and copies[1] == y


def test_direct_apply_hides_the_backward_from_dynamo():
    class Double(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)
        backward = staticmethod(lambda ctx, g: g * 2 + torch.compiler.is_dynamo_compiling())

    x = leaf()
    y = private.direct_apply(Double)(x).sum()
    assert torch.compile(lambda: grad(y, x), backend="eager")()[0].tolist() == [2, 2]


def test_transforms():
    def inside(x):
        assert private.is_wrapper(x) and private.is_transformed()
        with private.without_transforms():
            assert not private.is_transformed()
        escaped.append(x)
        return x.sum()

    assert torch._C._functorch._wrap_for_grad.__module__.startswith(private.STATEFUL_MODULES)
    escaped = []
    torch.func.grad(inside)(torch.ones(2))
    assert not private.is_wrapper(private.unwrap_dead_wrappers(tuple(escaped))[0])
    hidden = private.hide_axis(torch.ones(3, 2), 0, 1)
    assert private.has_hidden_axis(hidden) and private.reveal_axis(hidden, 1, 3, 0).shape == (3, 2)
    with private.restoring_transforms():
        torch._C._functorch._grad_increment_nesting()
        forward_ad.enter_dual_level()
    assert not private.is_transformed()


def test_tensors():
    x = private.empty_on_cpu((2, 3), (1, 2), torch.int32)
    assert (x.shape, x.stride(), x.dtype) == ((2, 3), (1, 2), torch.int32)
    assert private.version_of(x) + 1 == private.version_of(x.zero_())
    alias = private.reinterpret(x[1], (2,), (2,), 2)  # the offset is added to the tensor's own
    assert (alias.storage_offset(), alias.stride(), alias.data_ptr()) == (
        3,
        (2,),
        x.data_ptr() + 12,
    )
    assert private.version_of(alias.zero_()) == private.version_of(x) == 1
    assert not private.reinterpret(torch.ones(2, requires_grad=True), (1,), (1,), 0).requires_grad
    assert private.is_view_tensor(x[0]) and not private.is_view_tensor(x)
    assert private.is_zero_tensor(torch._efficientzerotensor(2)) and not private.is_zero_tensor(x)
    for ask in (private.is_flattenable, private.has_own_dispatch):
        assert ask(Index([0])) and not ask(x)
    leaves, spec = private.tree_flatten({"a": [x, 1]})
    assert leaves == private.tree_leaves(private.tree_unflatten(leaves, spec)) == [x, 1]
    assert private.tree_map_only(int, str, (1, 2.0)) == ("1", 2.0)
    indices, values = private.coo_arrays(torch.sparse_coo_tensor([[1, 1]], [2, 3], [2]))
    assert (indices.tolist(), values.tolist()) == ([[1, 1]], [2, 3])


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="this torch has no GPU support")
def test_what_only_a_gpu_can_call():
    names = private.empty_on_gpu, private.current_gpu, private.raw_stream, private.is_capturing
    assert all(map(inspect.isbuiltin, names))
    assert list(inspect.signature(private.spin_gpu).parameters) == ["cycles"]


def test_ops():
    assert isinstance(aten.add.Tensor, private.OpOverload)
    assert isinstance(aten.add, private.OpOverloadPacket)
    assert isinstance(torch.ops.higher_order.cond, private.HigherOrderOperator)
    assert private.schema_of(aten.add_.Tensor).is_mutable
    assert private.is_composite(aten.linear.default) and not private.is_composite(aten.mm.default)
    assert aten.roll.default in private.get_decompositions([aten.roll.default])
    assert private.PythonPrinter().doprint(sympy.Symbol("n") * 2) == "2*n"


def test_fakes_and_symbols():
    env = ShapeEnv(duck_shape=False)
    symbols = [env.create_symbol(5, private.ConstantSource(name)) for name in "ab"]
    a, b = (env.create_symintnode(symbol, hint=5) for symbol in symbols)
    assert a == b and a.node.expr == b.node.expr
    assert [private.first_symbol(size) for size in (a, b)] == symbols
    with private.FakeTensorMode(), private.python_dispatcher():
        x = torch.ones(2)
        assert isinstance(x, private.FakeTensor) and private.is_traced()
        with pytest.raises(private.DynamicOutputShape):
            x.nonzero()
        with pytest.raises(private.DataDependentOutput):
            torch.equal(x, x + 1)
    assert private.UnsupportedOperator(aten.mm.default).func is aten.mm.default


def test_sizes_from_data():
    assert private.read_path([0, (1, 2)], (private.ItemKey(1), private.ItemKey(0))) == 1
    env = ShapeEnv()
    first, second = (env.create_unbacked_symint().node.expr for _ in range(2))
    private.rename_size(env, second, first)
    assert env.replace(second + 1) == first + 1
    functions = torch.cat, torch.unique, torch._C._nn.pad, torch.linalg.inv, aten.nonzero
    assert {function.__module__ for function in functions} <= {*private.OPERATOR_MODULES}


def test_modules():
    model = torch.nn.Sequential(torch.nn.BatchNorm1d(2))
    parameters, buffers, children = private.members_of(model[0])
    assert "weight" in parameters and "running_mean" in buffers and not children
    twin = private.ModuleProxy(model[0])
    assert twin.double() is twin and model[0].weight.dtype is torch.float64
    twin.load_state_dict(model[0].state_dict() | {"bias": torch.ones(2)})
    assert twin.state_dict()["bias"].tolist() == model[0].bias.tolist() == [1, 1]
    for given in (model, leaf):
        assert private.original_of(torch.compile(given, backend="eager")) is given


def test_what_dynamo_tells_a_backend():
    def backend(graph, inputs):
        nodes = graph.graph.find_nodes(op="placeholder")
        assert private.compile_lock._is_owned()
        seen.append(sum(map(private.is_static_input, nodes)))
        seen.append(any(isinstance(node.meta["example_value"], torch.SymInt) for node in nodes))
        with private.tracing(
            context := private.TracingContext(private.TracingContext.get().fake_mode)
        ):
            assert private.TracingContext.get() is context
        return graph.forward

    def fn(x):
        y = weight * x
        print(end="")
        return y

    seen, x, weight = [], torch.ones(3, 2), torch.nn.Parameter(torch.ones(2))
    private.mark_dynamic_axes(x, {0})
    torch.compile(fn, backend=backend)(x)
    assert seen == [1, True] and private.graph_break_reasons[-1].user_stack
    assert private.dynamo_config.recompile_limit > 0
    assert issubclass(private.RestartAnalysis, torch._dynamo.exc.TorchDynamoException)
    hidden = private.disable_dynamo(lambda: torch.compiler.is_dynamo_compiling())
    assert not torch.compile(lambda: hidden(), backend="eager")()


def test_inductor(monkeypatch):
    from torch._inductor import compile_fx

    def inner(graph, inputs, static_input_idxs, **options):
        raise LookupError(list(static_input_idxs), options["cudagraphs"].value)

    graph = torch.fx.symbolic_trace(lambda a, b: (a + b,))
    private.mark_static_inputs(graph, [False, True])
    assert not private.inductor_config.triton.cudagraphs
    monkeypatch.setattr(compile_fx, "_compile_fx_inner", inner)
    patches = private.mode_options("reduce-overhead")
    with (
        private.autograd_config.patch(enable_autograd_cache=False),
        pytest.raises(LookupError) as e,
    ):
        private.compile_fx(graph, [torch.ones(2), torch.ones(2)], config_patches=patches)
    assert e.value.args == ([1], True)


def test_the_cuda_graph_manager_is_where_it_is_looked_for():
    from torch._inductor import cudagraph_trees

    assert private.cuda_graph_trees() is cudagraph_trees
    assert "create_if_none_exists" in inspect.signature(cudagraph_trees.get_manager).parameters


def test_hide_from_dynamo_covers_what_a_function_calls():
    def inner(x):
        return x + 1

    def outer(x):
        return inner(x)

    def breaking(x):
        return torch._dynamo.disable(recursive=False)(lambda: outer(x))()

    for is_hidden in (False, True):
        torch._dynamo.reset()
        private.hide_from_dynamo(*[outer] * is_hidden)
        graphs = []
        torch.compile(breaking, backend=lambda g, _, graphs=graphs: graphs.append(g) or g)(leaf())
        assert any("l_x_ + 1" in graph.code for graph in graphs) is not is_hidden


def test_a_node_that_donates_nothing_can_be_retained_after_it_was_not():
    fn, x = torch.compile(torch.sin, backend="aot_eager"), torch.ones(2, requires_grad=True)
    with private.autograd_config.patch(donated_buffer=False):
        result = fn(x)
    private.donate_nothing(result.grad_fn)
    result.sum().backward()
    fn(x).sum().backward(retain_graph=True)


def test_a_node_says_whether_its_gradient_is_sparse():
    table, index = torch.ones(2, 2, requires_grad=True), torch.tensor([[1]])
    for sparse in (False, True):
        rows = torch.nn.functional.embedding(index, table, sparse=sparse)
        picked = table.gather(0, index, sparse_grad=sparse)
        assert {private.has_sparse_backward(t.grad_fn) for t in (rows, picked)} == {sparse}


def test_a_dual_level_is_seen():
    with torch.autograd.forward_ad.dual_level():
        assert private.has_dual_level()
    assert not private.has_dual_level()


def test_every_name_has_a_test():
    names = {*private.PATHS, *private.__all__}
    own = (n for n, f in vars(private).items() if getattr(f, "__module__", "") == private.__name__)
    names.update(name for name in own if not name.startswith("_"))
    tested = re.findall(r"private\.(\w+)", Path(__file__).read_text())
    assert names - set(tested) == set()


def test_no_other_module_uses_a_private_name():
    """An attribute with an underscore is idxc's own, an ATen op, or else somebody's private one."""
    trees = {path: ast.parse(path.read_text()) for path in ROOT.rglob("*.py")}
    trees = {
        path: tree
        for path, tree in trees.items()
        if "torch_private" not in path.parts
        and re.search("torch|idxc.(backend|frontend)", ast.unparse(tree))
    }
    own = {"_replace", "_fields", "_getframe", "_exit", "_name", "_print_Symbol"}  # not torch's
    found = []
    for path, node in ((path, node) for path, tree in trees.items() for node in ast.walk(tree)):
        if isinstance(node, ast.Attribute) and re.match("_[^_]", node.attr):
            is_own = (
                ast.unparse(node.value) in ("self", "cls", "super()", "aten") or node.attr in own
            )
            found += [] if is_own else [f"{path.name}: {ast.unparse(node)}"]
        elif isinstance(node, ast.Import | ast.ImportFrom):
            found += re.findall(r"^\w+ torch\b.*[ .]_[^_].*", ast.unparse(node))
        elif isinstance(node, ast.Constant) and re.match(r"torch\._\w", str(node.value)):
            found.append(f"{path.name}: {node.value}")
    assert found == []


def test_wrappers_and_their_overrides():
    class Wrapper(torch.Tensor):
        __torch_function__ = classmethod(lambda *_: "function")
        __torch_dispatch__ = classmethod(lambda *_: torch.ones(1))

    wrapper = private.new_wrapper(Wrapper, [2], strides=[1], dtype=torch.int8, device="cpu")
    assert wrapper.neg() == "function"
    with private.without_subclasses():
        assert wrapper.neg().tolist() == [1] and wrapper.dtype is torch.int8
    layer = torch.nn.Linear(1, 1, bias=False)
    assert private.own_parameters(layer)["weight"] is layer.weight


def test_the_profiler():
    assert not private.is_profiling()
    with torch.profiler.profile(record_shapes=True) as profiler:
        assert private.is_profiling()
        with private.ProfilerEvent("seen", (torch.ones(3),)):
            pass
    assert [e.input_shapes for e in profiler.events() if e.name == "seen"] == [[[3]]]


@pytest.mark.parametrize("is_retained", [False, True])
def test_saved_tensors_are_released_unless_the_graph_is_retained(is_retained):
    class Saving(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(hidden := x * 2)
            held.append(weakref.ref(hidden))
            return x * 2

        @staticmethod
        def backward(ctx, g):
            getattr(ctx, private.RELEASE_SAVED)()
            assert (held[0]() is not None) is is_retained
            return g

    held = []
    Saving.apply(leaf()).sum().backward(retain_graph=is_retained)
