"""Compiles a graph convolution with its gradient, and runs it on the words of Python's own help.

Each distinct word is a node, and each word of the text receives a message from the one before it.
Real ids are skewed: "the" alone is the end of thousands of edges.
"""

import re
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import torch

from idxc.bench.harness import keep_freed_memory, time_in_turns
from idxc.pipeline import compile_module
from idxc.runtime.load import load_program
from idxc.source import read_module
from idxc.targets import find_target

WIDTH = 64
TOLERANCE = 1e-5


def eager(x, src, dst, weight):
    return torch.zeros_like(x).index_add(0, dst, x.index_select(0, src) * weight[:, None])


def step(function, x, src, dst, weight, cotangent):
    """The result, and the gradients of `x` and `weight`."""
    x, weight = x.detach().requires_grad_(), weight.detach().requires_grad_()
    out = function(x, src, dst, weight)
    return (out.detach(), *torch.autograd.grad(out, (x, weight), cotangent))


def main():
    module = read_module(Path(__file__).with_name("gcn.mlir"))
    print(f"== The module\n\n{module!s}\n")
    program = compile_module(module, find_target("cpu"), grad=True)
    print(f"== After the passes, with its gradient\n\n{module!s}\n")
    compiled = load_program(program)

    numbers = {}
    words = re.findall(r"\w+", " ".join(topics.values()).lower())
    ids = torch.tensor([numbers.setdefault(word, len(numbers)) for word in words])
    src, dst = ids[:-1].clone(), ids[1:].clone()
    torch.manual_seed(0)
    x, cotangent = torch.randn(2, len(numbers), WIDTH)
    inputs = (x, src, dst, torch.rand(len(src)), cotangent)
    print(f"== On {len(src):,} pairs of {len(numbers):,} distinct words, {WIDTH} features each\n")

    exact = step(eager, *(t.double() if t.is_floating_point() else t for t in inputs))
    names = ("result", "gradient of x", "gradient of weight")
    for name, got, wanted in zip(names, step(compiled, *inputs), exact, strict=True):
        error = ((got - wanted).abs().max() / wanted.abs().max()).item()
        print(f"{name:20}relative error against float64: {error:.1e}")
        if not error < TOLERANCE:
            raise SystemExit(f"the {name} is wrong: the tolerance is {TOLERANCE}")

    keep_freed_memory()  # or else page faults would make eager torch slower still
    contenders = {"eager torch": eager, "idxc": compiled}
    times = time_in_turns({name: partial(step, f, *inputs) for name, f in contenders.items()})
    print(f"\nForward and backward, on {torch.get_num_threads()} threads:")
    for name, seconds in times.items():
        print(f"  {name:12}{1000 * seconds:7.2f} ms {times['eager torch'] / seconds:5.1f}x")


if __name__ == "__main__":
    main()
