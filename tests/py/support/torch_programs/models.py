"""Writes a random model: a few steps, some of them wrapped in a feature of autograd's."""

import re
from dataclasses import dataclass

from torch_programs import steps

# In the order of `forward`'s parameters.
INPUTS = (
    *("x", "y", "w", "features", "memory", "labels", "source", "target", "mask"),
    *("k", "rate", "log", "batch", "data"),
)
_TENSORS = r"(?<![\w.'])(?:[ne]\d+|x|y|w|features|memory|labels|source|target|mask)\b"


@dataclass(frozen=True)
class Model:
    source: str
    inputs: list[str]
    layers: list[str]
    results: list[str]  # the keys of the dict that it returns


def write_model(chooser, length, is_pure, has_convolution):
    values, lines, unused = {"N": [], "E": []}, [], []
    if has_convolution:
        lines.append("n0 = smoothed(x)")
        values["N"].append("n0")
    for number in range(1, length + 1):
        step = _choose_step(chooser, steps.LATER if number > 1 else steps.FIRST, is_pure)
        operands = _choose_operands(chooser, values)
        text = _wrap(chooser, step).format(**operands)
        text = _checkpoint(chooser, text) if chooser.random() < 0.12 else text
        kind = re.findall(r"\b([NE]) = ", text)[-1]
        if chooser.random() < 0.22:
            text += "\n" + chooser.choice(steps.SEQUELS).replace("V", kind)
        made = {kind: f"{kind.lower()}{number}", "L": f"side{number}"}
        unused = [name for name in unused if not re.search(rf"\b{name}\b", text)]
        for letter, name in made.items():
            text, count = re.subn(rf"\b{letter}\b", name, text)
            unused += [name] * bool(count)
        values[kind].append(made[kind])
        lines += text.split("\n")
    extra = chooser.choice([*values["N"], *values["E"]])
    results = {name: name for name in unused}
    if chooser.random() < 0.3:
        results["extra"] = chooser.choice([extra, f"{extra}.t()"])
    lines += ["return {", *(f"    {key!r}: {value}," for key, value in results.items()), "}"]
    return _assemble(lines, [*results])


def _choose_step(chooser, groups, is_pure):
    (group,) = chooser.choices(*zip(*groups, strict=True))
    return chooser.choice([s for s in group if not (is_pure and any(w in s for w in steps.IMPURE))])


def _choose_operands(chooser, values):
    """Mostly recent values, but also inputs, so that some results have nothing in common."""

    def operand(kind, inputs):
        if values[kind] and chooser.random() < 0.75:
            return values[kind][-chooser.choice((1, 1, 2, 3)) % len(values[kind])]
        return chooser.choice(inputs)

    nodes = {name: operand("N", ["x", "x", "y", "features"]) for name in "nm"}
    edges = {name: operand("E", ["w"]) for name in "ef"}
    return nodes | edges | dict(zip("ij", chooser.sample(["source", "target"], 2), strict=True))


def _split(step):
    """The kind and the expression, if the step is nothing more than those."""
    is_plain = "\n" not in step and step[1:4] == " = "
    return (step[0], step[4:]) if is_plain else (None, None)


def _wrap(chooser, step):
    kind, value = _split(step)
    if kind and not re.search("mask|labels|slope", step) and chooser.random() < 0.1:
        value = re.sub(r"\{[efij]\}", r"\g<0>[mask]", value)
        if kind == "E":
            kind, value = "N", f"{{m}}.index_add(0, {{j}}[mask], {value})"
    if kind and chooser.random() < 0.1 and (used := re.findall(r"\{[nmef]\}", value)):
        source = chooser.choice(used)
        return f"{'N' if source[1] in 'nm' else 'E'} = slope({value}, {source})"
    if kind and chooser.random() < 0.05:
        return f"with torch.no_grad():\n    {kind} = {value}"
    return f"{kind} = {value}" if kind else step


def _checkpoint(chooser, text):
    kind, value = _split(text)
    if not kind or "random.random" in value:
        return text
    names = ", ".join(dict.fromkeys(re.findall(_TENSORS, value)))
    is_reentrant = chooser.random() < 0.15
    return f"{kind} = checkpoint(lambda {names}: {value}, {names}, use_reentrant={is_reentrant})"


def _assemble(lines, results):
    body = "\n".join(f"        {line}" for line in lines)
    inputs = [name for name in INPUTS if re.search(rf"(?<![\w.']){name}\b", body)]
    layers = [name for name in steps.LAYERS if f"self.{name}" in body]
    source = [
        "class Model(nn.Module):",
        "    def __init__(self):",
        "        super().__init__()",
        *(f"        self.{name} = {steps.LAYERS[name]}" for name in layers),
        "",
        f"    def forward(self, {', '.join(inputs)}):",
        body,
    ]
    return Model("\n".join(source), inputs, layers, results)
