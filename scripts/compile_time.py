"""Times `idxc compile` on generated modules, to show how the time grows with the op count.

    python scripts/compile_time.py 1000 10000 [--shapes layers,tables] [compile's flags]

The figures are seconds of CPU time. The first includes importing the compiler.
"""

import argparse
import sys
import tempfile
import time
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path

from idxc import cli

TYPES = """
!x = tensor<?x16xf32, #idx.dims<"N">>
!m = tensor<?x16xf32, #idx.dims<"E">>
!i = tensor<?xi64, #idx.dims<"E">>
"""


def function(arguments, lines, results, name="f"):
    values, types = ", ".join(results), ", ".join(results.values())
    body = "\n".join(lines)
    return (
        f"func.func @{name}({arguments}) -> ({types}) {{\n{body}\nreturn {values} : {types}\n}}\n"
    )


def chain(count):
    """Elementwise ops, each of which uses the two before it."""
    lines = [
        f"%x{k + 2} = idx.{('add', 'mul', 'sub')[k % 3]} %x{k + 1}, %x{k} : !x"
        for k in range(count)
    ]
    return function("%x0: !x, %x1: !x", lines, {f"%x{count + 1}": "!x"})


def layers(count, name="f"):
    """A deep graph network."""
    lines = [
        f'%h{k} = idx.bmm %x{k}, %w "nk,kf->nf" : !x\n'
        f"%g{k} = idx.gather %h{k}[%src] axis 0 : !m\n"
        f"%m{k} = idx.mul %g{k}, %gate : !m\n"
        f"%s{k} = idx.scatter_add %x{k}[%dst], %m{k} axis 0 : !x\n"
        f"%x{k + 1} = idx.tanh %s{k} : !x"
        for k in range(count // 5)
    ]
    arguments = "%x0: !x, %w: tensor<16x16xf32>, %gate: !m, %src: !i, %dst: !i"
    return function(arguments, lines, {f"%x{count // 5}": "!x"}, name)


def tables(count):
    """Independent lookups, each with sizes of its own that must be inferred."""
    rows, numbers = "tensor<?x16xf32>", range(count)
    arguments = ", ".join(f"%t{k}: {rows}, %i{k}: tensor<?xi64>" for k in numbers)
    lines = [f"%y{k} = idx.gather %t{k}[%i{k}] axis 0 : {rows}" for k in numbers]
    return function(arguments, lines, {f"%y{k}": rows for k in numbers})


def functions(count):
    """Many small functions."""
    return "".join(layers(10, f"f{k}") for k in range(count // 10))


def concat(count):
    """Many arguments, joined."""
    pieces, whole = [f"%x{k}" for k in range(count)], "tensor<?x16xf32>"
    lines = [f"%c = idx.concat {', '.join(pieces)} axis 0 : {whole}", f"%y = idx.tanh %c : {whole}"]
    return function(", ".join(f"{piece}: !x" for piece in pieces), lines, {"%y": whole})


def columns(count):
    """One tensor is cut up, and its pieces are joined in another order."""
    count, piece = count // 2, "tensor<?x1xf32>"
    whole, order = f"tensor<?x{count}xf32>", [*range(0, count, 2), *range(1, count, 2)]
    lines = [
        f"%s{k} = idx.slice %x axis 1 start {k} : {piece}\n%t{k} = idx.tanh %s{k} : {piece}"
        for k in order
    ]
    lines.append(f"%y = idx.concat {', '.join(f'%t{k}' for k in order)} axis 1 : {whole}")
    return function(f"%x: {whole}", lines, {"%y": whole})


def rows(count):
    """A tensor is written row by row."""
    count, row = count // 2, "tensor<1x16xf32>"
    whole = f"tensor<{count}x16xf32>"
    lines = [
        f"%r{k + 1} = idx.tanh %r{k} : {row}\n"
        f"%x{k + 1} = idx.update_slice %x{k}, %r{k + 1} axis 0 start {k} : {whole}"
        for k in range(count)
    ]
    return function(f"%x0: {whole}, %r0: {row}", lines, {f"%x{count}": whole})


def fan_out(count):
    """One value, in every result."""
    lines = [f"%y{k} = idx.mul %shared, %w{k} : !x" for k in range(count)]
    arguments = ", ".join(["%x: !x", *(f"%w{k}: !x" for k in range(count))])
    results = {f"%y{k}": "!x" for k in range(count)}
    return function(arguments, ["%shared = idx.tanh %x : !x", *lines], results)


def fan_in(count):
    """The sum of many arguments."""
    lines = [f"%x{k + 1} = idx.add %x{k}, %w{k} : !x" for k in range(count)]
    arguments = ", ".join(["%x0: !x", *(f"%w{k}: !x" for k in range(count))])
    return function(arguments, lines, {f"%x{count}": "!x"})


def views(count):
    """A chain of views that do not cancel."""
    wide, tall = "tensor<?x4x6xf32>", "tensor<?x6x4xf32>"
    lines = [
        f"%p{k} = idx.permute %x{k} order [0, 2, 1] : {tall}\n"
        f"%x{k + 1} = idx.reshape %p{k} : {wide}"
        for k in range(count // 2)
    ]
    return function(f"%x0: {wide}", lines, {f"%x{count // 2}": wide})


def scatters(count):
    """Independent scatters by one index."""
    lines = [f"%y{k} = idx.scatter_add %x[%dst], %m{k} axis 0 : !x" for k in range(count)]
    arguments = ", ".join(["%x: !x, %dst: !i", *(f"%m{k}: !m" for k in range(count))])
    return function(arguments, lines, {f"%y{k}": "!x" for k in range(count)})


def updates(count):
    """Scatters by one index, each into the last."""
    lines = [f"%x{k + 1} = idx.scatter_add %x{k}[%dst], %m{k} axis 0 : !x" for k in range(count)]
    arguments = ", ".join(["%x0: !x, %dst: !i", *(f"%m{k}: !m" for k in range(count))])
    return function(arguments, lines, {f"%x{count}": "!x"})


DEEP = (chain, layers, rows, fan_in, views, updates)
WIDE = (tables, functions, concat, columns, fan_out, scatters)
SHAPES = {shape.__name__: shape for shape in (*DEEP, *WIDE)}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("counts", nargs="+", type=int)
    parser.add_argument("--shapes", default=",".join(SHAPES))
    options, flags = parser.parse_known_args()
    for shape in options.shapes.split(","):
        for count in options.counts:
            with tempfile.TemporaryDirectory() as scratch, redirect_stdout(StringIO()):
                module = Path(scratch, "module.mlir")
                module.write_text(TYPES + SHAPES[shape](count))
                start = time.process_time()
                if cli.main(["compile", str(module), "-o", scratch, *flags]):
                    sys.exit(1)
                seconds = time.process_time() - start
            print(f"{shape:10}{count:7} ops {seconds:7.2f} s", flush=True)


if __name__ == "__main__":
    main()
