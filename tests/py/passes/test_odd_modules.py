"""Valid modules that no frontend would write, compiled with their derivatives and run."""

import numpy as np
import pytest
import torch

from idxc.dialects.builder import functions
from idxc.dialects.sizes import names_in, substitute
from idxc.limits import MAX_RANK
from idxc.pipeline import compile_module
from idxc.program.artifact import SizeSlot
from idxc.program.folder import read_program, write_program
from idxc.reference import interpret
from idxc.runtime.host import load_functions
from idxc.source import parse_module
from idxc.targets import find_target

ALIASES = f"""
!x = tensor<?x2xf32, #idx.dims<"N">>
!i = tensor<?xi64, #idx.dims<"N">>
!n = !idx.size<"N">
!deep = tensor<2x{"1x" * (MAX_RANK - 3)}2x3xf32>
!peed = tensor<3x2x{"1x" * (MAX_RANK - 3)}2xf32>
"""
MODULES = {
    "nothing": "func.func @f() { return }",
    "no results": "func.func @f(%x: !x) { %y = idx.exp %x : !x\n return }",
    "no arguments": """func.func @f() -> tensor<3xf32> {
        %y = idx.iota axis 0 : tensor<3xf32>
        return %y : tensor<3xf32> }""",
    "only a size": """func.func @f(%n: !n) -> (!x, !n, !idx.size<"N*N//2">) {
        %y = idx.extent "N*N" : !x
        %m = idx.size : !idx.size<"N*N//2">
        return %y, %n, %m : !x, !n, !idx.size<"N*N//2"> }""",
    "arguments returned twice": """func.func @f(%x: !x, %unused: !x, %i: !i) -> (!x, !x, !i) {
        return %x, %x, %i : !x, !x, !i }""",
    "integers only": """func.func @f(%i: !i) -> !i {
        %y = idx.scatter_max %i[%i], %i axis 0 : !i
        return %y : !i }""",
    "no path from argument to result": """func.func @f(%x: !x) -> !x {
        %y = idx.constant 1.0e300 : !x
        return %y : !x }""",
    "empty tensors": """func.func @f(%x: tensor<0x2xf32>, %i: tensor<0xi8>) -> tensor<2xf32> {
        %g = idx.gather %x[%i] axis 0 : tensor<0x2xf32>
        %y = idx.max %g axes [0] : tensor<2xf32>
        return %y : tensor<2xf32> }""",
    "ops that do nothing": """func.func @f(%x: !x) -> !x {
        %a = idx.sum %x axes [] : !x
        %b = idx.broadcast %a axes [] : !x
        %c = idx.concat %b axis 0 : !x
        %d = idx.permute %c order [0, 1] : !x
        %e = idx.cast %d : !x
        %y = idx.update_slice %x, %e axis 0 start 0 : !x
        return %y : !x }""",
    "scalars": """func.func @f(%x: tensor<f64>, %v: tensor<3xf64>, %i: tensor<i64>) -> tensor<f64> {
        %g = idx.gather %v[%i] axis 0 : tensor<f64>
        %y = idx.bmm %x, %g ",->" : tensor<f64>
        return %y : tensor<f64> }""",
    "the highest rank": f"""func.func @f(%x: !deep, %i: tensor<3xi64>) -> !peed {{
        %g = idx.gather %x[%i] axis {MAX_RANK - 1} : !deep
        %y = idx.permute %g order {list(range(MAX_RANK))[::-1]} : !peed
        return %y : !peed }}""",
    "names that derivatives would take": """func.func @f(%x: !x) -> !x {
        %y = idx.mul %x, %x : !x
        return %y : !x }
        func.func @f_forward() { return }
        func.func @f_backward() { return }
        func.func @f_jvp() { return }
        func.func private @"" () { return }""",
    "sizes named as internals": """func.func @f(%x: tensor<?x?xf32, #idx.dims<"_unknown0", "_">>,
                                                %i: tensor<?xi64>) -> tensor<?x?xf32> {
        %y = idx.gather %x[%i] axis 1 : tensor<?x?xf32>
        return %y : tensor<?x?xf32> }""",
    "foreign attributes": """module @m attributes {a.b = "c"} {
        func.func @f(%x: !x {a.name = "x"}) -> (!x {a.name = "y"}) attributes {a.pure} {
        %y = idx.neg %x : !x
        return %y : !x } }""",
}


def make_arguments(slots):
    random, arguments = np.random.default_rng(0), []
    for slot in slots:
        if isinstance(slot, SizeSlot):
            arguments.append(3)
            continue
        shape = [substitute(dim, dict.fromkeys(names_in(dim), 3)) for dim in slot.shape]
        arguments.append(np.array(3 * random.random(shape)).astype(slot.dtype.torch_name))
    return arguments


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize("name", MODULES)
def test_it_compiles_for_every_target_and_agrees_with_the_interpreter(name, tmp_path):
    text = ALIASES + MODULES[name]
    for target in ("triton", "hip", "cpu"):
        module = parse_module(text)
        write_program(compile_module(module, find_target(target), grad=True, jvp=True), tmp_path)
        parse_module(str(module))
        program = read_program(tmp_path)
    arguments = make_arguments(next(f for f in program.functions if f.name == "f").arguments)
    tensors = [a if isinstance(a, int) else torch.from_numpy(a) for a in arguments]
    wanted = interpret(next(functions(parse_module(text))), arguments)
    results = load_functions(program)["f"](*tensors)
    for result, value in zip(results, wanted, strict=True):
        np.testing.assert_allclose(result, value, rtol=1e-6)
    storages = [t.data_ptr() for t in (*tensors, *results) if torch.is_tensor(t) and t.numel()]
    assert len(set(storages)) == len(storages)
