"""From a seed to a program that eager runs."""

import random
import re

from torch_programs.callers import Risk, write_caller
from torch_programs.compare import eager_allows
from torch_programs.models import write_model

_BACKEND, _EAGER = "torch.compile(model, backend='idxc'{})", {"rest": "eager"}
# Each way in, its options, and its share of the programs. Inductor takes many seconds over one.
WAYS = {
    "backend": (_BACKEND, _EAGER, 18),
    "dynamic": (_BACKEND.format(", dynamic=True{}"), _EAGER, 8),
    "guarded": ("idxc.compile(model{})", {}, 20),
    "pure": ("idxc.compile(model{})", {"pure": True}, 25),
    "inductor": (_BACKEND, {}, 0.3),
}
# How many times the inputs are made anew, and how often. Dynamo compiles a frame eight times.
_ROUNDS = {1: 60, 2: 32, 3: 7, 14: 1}


def builds_kernels(seed):
    """The C compiler takes longer than all the rest, so most programs use the interpreter."""
    return seed % 8 == 0


def write_program(seed, way=None):
    chooser = random.Random(seed)
    (usual,) = chooser.choices([*WAYS], [share for *_, share in WAYS.values()])
    way = way or usual
    (rounds,) = chooser.choices([*_ROUNDS], _ROUNDS.values())
    explains = 8 if way == "backend" and chooser.random() < 0.01 else 0
    length = chooser.choice([1, 2] if rounds > 4 or explains else [2, 2, 3, 3, 4, 5])
    while True:
        model = write_model(chooser, length, way == "pure", way == "inductor")
        if rounds > 4 and "calls" in model.layers:
            continue
        head = ["from torch_programs.prelude import *\n", f"{model.source}\n", f"seed({seed})"]
        if chooser.random() < 0.15:
            head.append("torch.set_default_dtype(torch.float64)")
        head += ["model = Model()", f"call = {_compiled(way, model)}"]
        for _ in range(4):  # since some steps allow few sizes
            if source := _settle([*head, *write_caller(chooser, model, rounds, explains)]):
                return source


def _compiled(way, model):
    text, options, _ = WAYS[way]
    if "dropout" in model.source:
        options = options | {"fallback_random": True}
    if options and text.startswith("torch."):
        options = {"options": options}
    return text.format("".join(f", {name}={value}" for name, value in options.items()))


def _settle(lines):
    """Takes each risk that eager allows."""

    def source(taken):
        texts = [
            (line.text if place in taken else line.otherwise) if isinstance(line, Risk) else line
            for place, line in enumerate(lines)
        ]
        return "".join(f"{text}\n" for text in texts if text)

    risks, taken = [place for place, line in enumerate(lines) if isinstance(line, Risk)], []
    if eager_allows(source(risks)):
        return source(risks)
    if not eager_allows(source(taken)):
        return None
    for risk in sorted(risks, key=lambda place: "_(" in lines[place].text):  # writes come last
        taken += [risk] * eager_allows(source([*taken, risk]))
    return source(taken) if re.search(r"backward\(|gradients\(", source(taken)) else None
