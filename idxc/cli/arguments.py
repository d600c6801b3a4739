"""The command line's grammar and help."""

from __future__ import annotations

import argparse

from idxc import __version__
from idxc.limits import MAX_ELEMENTS
from idxc.targets import DEFAULT_ARCHITECTURES, GPUS, Target, find_target

_MODULE = "a module, or - for standard input"


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="idxc",
        description="A compiler for indexing and its gradients.",
        epilog="example:\n  idxc compile examples/gcn.mlir --grad -o gcn",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"idxc {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(name: str, handler: str, summary: str, *examples: str) -> argparse.ArgumentParser:
        added = commands.add_parser(
            name,
            help=summary,
            description=summary[0].upper() + summary[1:] + ".",
            epilog="example:\n" + "\n".join(f"  idxc {name} {e}".rstrip() for e in examples),
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        added.set_defaults(handler=handler)
        return added

    add = command(
        "compile",
        "compile",
        "write a module's kernels and their manifest to a folder",
        "examples/gcn.mlir --grad -o gcn",
        "examples/gcn.mlir --target hip --arch gfx942 --no-atomics -o gcn_hip",
        "examples/gcn.mlir --grad --library -o gcn",
        "examples/gcn.mlir --size N=5000 --size E=100000 -o gcn",
    )
    add.add_argument("input", help=_MODULE)
    add.add_argument(
        "-o", "--output", metavar="DIR", help="the folder (default: the module's name, with .idxc)"
    )
    add.add_argument(
        "--library", action="store_true", help="also write libNAME.so and NAME.h, for use from C"
    )
    add.add_argument(
        "--weights",
        metavar="NPZ",
        help="arguments to build into the library (default: those that `idxc import` saved)",
    )
    add.add_argument(
        "--native", action="store_true", help="build the library for this processor only"
    )
    _add_sizes(add, "in a typical call, as advice to the passes")
    _add_target(add)
    _add_derivatives(add)
    _add_work(add)

    add = command(
        "opt",
        "opt",
        "verify a module, run passes on it, and print it",
        "examples/gcn.mlir -p differentiate,simplify,scatter-to-segments,cache-plans,fuse",
        "examples/gcn.mlir -p default --grad --remarks --timing",
    )
    add.add_argument("input", nargs="?", default="-", help=f"{_MODULE} (the default)")
    add.add_argument(
        "-p",
        "--passes",
        action="append",
        default=[],
        help="passes, with commas between them, or `default`",
    )
    add.add_argument("-o", "--output", metavar="FILE", help="write here, not to standard output")
    add.add_argument("--list-passes", action="store_true", help="say what each pass does, in order")
    add.add_argument(
        "--generic", "--print-op-generic", action="store_true", help="print MLIR's generic form"
    )
    add.add_argument(
        "--split-input-file",
        action="store_true",
        help="treat each part between lines of `// -----` as a module of its own",
    )
    _add_sizes(add, "in a typical call, as advice to the passes")
    _add_target(add)
    _add_derivatives(add)
    _add_work(add)

    add = command(
        "run",
        "run",
        "call a module or a compiled folder on the arrays of an .npz file",
        "examples/gcn.mlir --grad --inputs in.npz -o out.npz",
    )
    add.add_argument("input", help="a module or a compiled folder, or - for standard input")
    add.add_argument(
        "--inputs",
        metavar="NPZ",
        help="a file of the arrays arg0, arg1, ..., with cotangent0, ... or tangent0, ... for "
        "derivatives",
    )
    add.add_argument(
        "-o", "--output", metavar="NPZ", help="save out0, ..., grad0, ... and do not print them"
    )
    add.add_argument("--function", metavar="NAME", help="which one (default: the main function)")
    _add_target(add)
    _add_derivatives(add)

    add = command(
        "import",
        "import_model",
        "turn a torch model into a module, and save its parameters beside it",
        "model.pt2 -o model.mlir",
        "models.py:make_gcn -o gcn.mlir",
    )
    add.add_argument(
        "input",
        help="model.pt2, or file.py:factory where factory() returns (model, example_inputs); "
        "both are code, and must be trusted",
    )
    add.add_argument("-o", "--output", metavar="FILE", help="write here, not to standard output")

    add = command(
        "explain",
        "explain",
        "say which kernels a module becomes, and why",
        "examples/gcn.mlir --grad",
        "examples/gcn.mlir --grad --target triton --size N=20000 --size E=100000",
        "examples/gcn.mlir --grad --html > gcn.html",
        "examples/gcn.mlir --dot | dot -Tsvg > gcn.svg",
    )
    add.add_argument("input", help=_MODULE)
    _add_target(add)
    _add_derivatives(add)
    _add_sizes(add, "in a typical call, for the passes and the cost")
    form = add.add_mutually_exclusive_group()
    form.add_argument("--dot", action="store_true", help="print the graph, in Graphviz's language")
    form.add_argument("--html", action="store_true", help="print a page that draws the graph")

    add = command(
        "bench",
        "bench",
        "time a module, kernel by kernel",
        "examples/gcn.mlir --grad --size N=20000 --size E=100000",
    )
    add.add_argument("input", help="a module")
    _add_sizes(add, "in the random inputs")
    add.add_argument("--inputs", metavar="NPZ", help="use arg0, arg1, ... from this file")
    add.add_argument("--seconds", type=_seconds, default=2.0, help="how long to time (default: 2)")
    _add_target(add)
    add.add_argument("--grad", action="store_true", help="time forward plus backward")

    command("doctor", "doctor", "report what idxc finds on this machine, and what is missing", "")
    return parser


def _add_target(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--target", choices=list(DEFAULT_ARCHITECTURES), help="default: cpu")
    parser.add_argument("--arch", help=f"the GPU: {', '.join(GPUS)}")
    parser.add_argument(
        "--no-atomics", action="store_true", help="always sort, for the same bits on every run"
    )


def _add_derivatives(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--grad", action="store_true", help="add the gradient for every float argument"
    )
    parser.add_argument("--jvp", action="store_true", help="add the forward-mode derivative")


def _add_work(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the compiler's work, on standard error").add_argument
    add("--print-ir-after-all", action="store_true", help="print the module after each pass")
    add("--remarks", action="store_true", help="say why each rewrite fired, or did not")
    add("--timing", action="store_true", help="say how long each pass took")


def target_of(options: argparse.Namespace) -> Target:
    return find_target(options.target or "cpu", options.arch, not options.no_atomics)


def _add_sizes(parser: argparse.ArgumentParser, use: str) -> None:
    parser.add_argument(
        "--size",
        action="append",
        default=[],
        type=_size,
        metavar="NAME=N",
        help=f"the value of a dynamic size {use}; may be repeated",
    )


def _size(text: str) -> tuple[str, int]:
    name, _, value = text.partition("=")
    if not (name and value.isascii() and value.isdigit()):
        raise argparse.ArgumentTypeError(f"write a name and a whole number, as in N=1000: {text!r}")
    if int(value) > MAX_ELEMENTS:
        raise argparse.ArgumentTypeError(f"{name} is above the limit of 2^60")
    return name, int(value)


def _seconds(text: str) -> float:
    try:
        if 0 < float(text) < float("inf"):
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"not a positive number: {text!r}")
