"""Walks ATen nodes and has the rules write each one."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import sympy
import torch
from torch.fx import Node
from torch.fx.node import map_aggregate
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Block, Region, SSAValue
from xdsl.utils.exceptions import VerifyException

from idxc.autodiff.functions import unbound_names
from idxc.dialects.builder import Builder, erase_dead_ops
from idxc.dialects.locations import NOWHERE, location
from idxc.dialects.sizes import Size
from idxc.dialects.types import SizeType, tensor_type
from idxc.dialects.typical import set_typical
from idxc.errors import ArgumentError, IdxcError, UnsupportedError
from idxc.frontend.importer.empty import joined
from idxc.frontend.importer.hints import hints_for
from idxc.frontend.locations import source_frame, source_line
from idxc.frontend.record.recorder import (
    constant,
    decompose,
    keep_gradient,
    own_backward,
    with_defaults,
)
from idxc.frontend.rules.constants import emit_runs
from idxc.frontend.rules.registry import RULES, Call
from idxc.frontend.rules.symbols import SYMBOLIC, Symbols
from idxc.frontend.rules.terms import Term, apply, with_gradient_of
from idxc.frontend.strides import inverse
from idxc.runtime.dtypes import dtype_for
from idxc.torch_private import OpOverload, schema_of


def describe(node: Node) -> str:
    target, line = node.target, source_line(node)
    name = str(target.overloadpacket) if isinstance(target, OpOverload) else node.name
    return f"{name} at {line}" if line else name


def schema_arguments(node: Node) -> list[Any]:
    assert isinstance(node.target, OpOverload)
    return [*with_defaults(node.target, node.args, node.kwargs).values()]


def fake_value(argument: Any) -> Any:
    return map_aggregate(argument, lambda a: a.meta["val"] if isinstance(a, Node) else a)


def is_tensor_node(node: Node) -> bool:
    return isinstance(node.meta.get("val"), torch.Tensor)


class Importer:
    """Builds one function. A node that cannot be imported fails only those that read it."""

    def __init__(self) -> None:
        self.block = Block()
        self.builder = Builder.at_end(self.block)
        self.symbols = Symbols(self.builder)
        self.values: dict[Node, Any] = {}
        self.keeps_sparse = False  # a module by itself has only dense gradients

    def add_argument(
        self, node: Node, order: Sequence[int] | None = None, repeated: Iterable[int] = ()
    ) -> None:
        """The argument holds the node's axes in `order`, and is constant along `repeated`."""
        fake = node.meta["val"]
        _check_tensor(fake)
        shape, order = self.symbols.shape(fake), order or range(fake.dim())
        kind = tensor_type([shape[axis] for axis in order], dtype_for(fake.dtype))
        argument = self.block.insert_arg(kind, len(self.block.args))
        term = Term.of(self.builder, argument).permute(inverse(order))
        for axis in repeated:
            term = term.slice(axis, 0, 1)
        self.values[node] = term.expand(shape)

    def emit(self, node: Node, origin: str | None = None) -> None:
        if origin is None:
            frame = source_frame(node)
            self.builder.location = location(*frame) if frame else NOWHERE
        try:
            self.values[node] = self.evaluate(node, origin or describe(node))
        except _Failed as failure:
            self.values[node] = failure
        except (IdxcError, VerifyException) as error:
            kind = type(error) if isinstance(error, IdxcError) else ArgumentError
            self.values[node] = _Failed(kind, origin or describe(node), str(error))

    def term(self, node: Node) -> Any:
        """The node's value. Raises the error of the first op that it needs and cannot have."""
        value = self.values[node]
        if isinstance(value, _Failed):
            raise value.kind(f"cannot import {value.origin}: {value.reason}")
        return value

    def result(self, node: Node) -> Term:
        term: Term = self.term(node)
        return term

    def size_named(self, name: str) -> sympy.Expr:
        return next(expr for expr, given in self.symbols.names.items() if given == name)

    def reason(self, node: Node) -> str | None:
        value = self.values[node]
        return value.reason if isinstance(value, _Failed) else None

    def finish(self, name: str, results: Sequence[SSAValue]) -> tuple[FuncOp, list[str]]:
        """The function, and the sizes that it takes after its tensors and its numbers."""
        self.block.add_op(ReturnOp(*results))
        erase_dead_ops(self.block)
        order = list(self.symbols.names.values())
        sizes = sorted(unbound_names(self.block.args, self.block.ops), key=order.index)
        for size in sizes:
            self.block.insert_arg(SizeType((Size.named(size),)), len(self.block.args))
        types = [a.type for a in self.block.args], [result.type for result in results]
        function = FuncOp(name, types, Region(self.block))
        return set_typical(function, hints_for(self.symbols, self.values)), sizes

    def read(self, argument: Any, is_position: bool = True) -> Any:
        if isinstance(argument, list | tuple):
            return [self.read(item) for item in argument]
        if isinstance(argument, Node):
            if isinstance(self.values[argument], _Failed):
                raise self.values[argument]
            return self.values[argument]
        if isinstance(argument, torch.Tensor):
            raise UnsupportedError("a tensor is written into the graph")
        is_symbolic = isinstance(argument, SYMBOLIC)
        return self.symbols.operand(argument, is_position) if is_symbolic else argument

    def arguments(self, node: Node) -> list[Any]:
        """What the node's rule takes."""
        assert isinstance(node.target, OpOverload)
        pairs = zip(schema_arguments(node), schema_of(node.target).arguments, strict=True)
        return [self.read(given, "int" in str(declared.type)) for given, declared in pairs]

    def evaluate(self, node: Node, origin: str) -> Any:
        if node.target is operator.getitem:
            return self.read(node.args[0])[node.args[1]]
        if node.target is constant:
            return self.apply(emit_runs, [node.meta["runs"]], [], node.meta["val"], origin)
        if node.target is keep_gradient:
            new, old = self.read(node.args)
            return new.detached() if old.constant is not None else with_gradient_of(new, old)
        if node.target is own_backward:
            return apply("own_backward", self.read(node.args[0]))
        if not isinstance(node.target, OpOverload) or node.target not in RULES:
            is_part = origin != describe(node)
            raise UnsupportedError(f"idxc has no rule for {node.target if is_part else 'this op'}")
        rule, fake = RULES[node.target], node.meta["val"]
        results = list(fake) if isinstance(fake, list | tuple) else [fake]
        present = [result for result in results if result is not None]
        inputs = [n.meta["val"] for n in node.all_input_nodes if is_tensor_node(n)]
        for tensor in inputs + present:
            _check_tensor(tensor)
        if rule.emit is None:
            return self._decompose(node, origin)
        fakes = fake_value(schema_arguments(node))
        marks = {
            "has_sparse_gradient": self.keeps_sparse and bool(node.meta.get("is_sparse_lookup")),
            "in_batch_norm": bool(node.meta.get("in_batch_norm")),
        }
        made = self.apply(rule.emit, self.arguments(node), fakes, fake, origin, **marks)
        is_cut = node.target is torch.ops.aten.detach.default or marks["has_sparse_gradient"]
        if is_cut or not isinstance(made, Term):
            return made
        operands = [self.values[n] for n in node.all_input_nodes[not rule.reads_first :]]
        return joined(made, [term for term in operands if isinstance(term, Term)])

    def apply(
        self,
        emit: Callable[..., Any],
        arguments: Sequence[Any],
        fakes: Any,
        fake: Any,
        origin: str,
        **marks: bool,
    ) -> Any:
        is_many = isinstance(fake, list | tuple)
        results = fake if is_many else [fake]
        shapes = [self.symbols.shape(result) for result in results]
        dtypes = [dtype_for(result.dtype) for result in results]
        call = Call(self.builder, self.symbols, fakes, shapes, dtypes, origin, **marks)
        before = self.block.last_op
        try:
            made = emit(call, *arguments)
            terms = [
                term.to(dtype).expand(shape)
                for term, dtype, shape in zip(
                    made if is_many else [made], dtypes, shapes, strict=True
                )
            ]
            op = self.block.last_op
            while op is not None and op is not before:
                op.verify_()
                op = op.prev_op
        except (IdxcError, VerifyException):
            while (op := self.block.last_op) is not None and op is not before:
                self.block.erase_op(op)
            raise
        return terms if is_many else terms[0]

    def _decompose(self, node: Node, origin: str) -> Any:
        graph, inputs, result = decompose(node)
        for inner, outer in inputs.items():
            self.values[inner] = self.read(outer)
        for inner in graph.nodes:
            if inner not in inputs:
                self.emit(inner, origin)
        return self.read(result)


class _Failed(Exception):
    def __init__(self, kind: type[IdxcError], origin: str, reason: str) -> None:
        self.kind, self.origin, self.reason = kind, origin, reason


def _check_tensor(tensor: torch.Tensor) -> None:
    if tensor.layout != torch.strided or tensor.is_nested:
        raise UnsupportedError("a tensor is sparse or nested")
    dtype_for(tensor.dtype)
