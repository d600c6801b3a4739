"""Writes what a random caller does with a model: calls, writes, hooks and backward passes."""

from dataclasses import dataclass

TABLES = "table", "sparse", "padded", "bag"


@dataclass(frozen=True)
class Risk:
    """A statement that eager may not allow, and what then takes its place."""

    text: str
    otherwise: str = ""


def write_caller(chooser, model, rounds, explains):
    """Statements and risks. Each round has new inputs, and mostly new sizes."""
    lines = ["notes = defaultdict(list)"]
    styles = {name: _choose_style(chooser, name) for name in model.inputs}
    arguments = ", ".join(model.inputs)
    is_long = rounds > 4  # Python's values then stay, or Dynamo's own guards would use it up.
    for number in range(rounds):
        lines.append(f"seed({number})")
        makers = _makers(chooser, number, 0 if is_long else number, is_long)
        lines += [f"{name} = {styles[name].format(makers[name])}" for name in model.inputs]
        if "temperature" in model.layers and not is_long:
            lines.append(f"model.temperature = {1 + number / 2}")
        if number == 0:
            lines += [f"idxc.explain(model, {arguments})"] * explains
        if chooser.random() < (0.4 if "norm" in model.layers else 0.0) and not is_long:
            lines.append(f"model.train({chooser.random() < 0.5})")
        call = f"call({arguments})"
        if rounds > 1 and chooser.random() < (0.3 if is_long else 0.15):
            mode = chooser.choice(["no_grad", "no_grad", "inference_mode"])
            lines.append(Risk(f"with torch.{mode}(): r = {call}"))
            continue
        lines += _train(chooser, model, call)
        if chooser.random() < 0.15:
            lines += _fail(chooser, model, call)
        if chooser.random() < 0.7:
            lines.append("model.zero_grad()")
        lines.append("after = torch.rand(1)")
    return lines


def _choose_style(chooser, name):
    """How an input differs from a plain tensor, in every round."""
    odds = {
        "features": {"inference({})": 0.4},
        "source": {"inference({})": 0.02, "typed_index({})": 0.06},
        "x": {"{} * 1": 0.1, "{}.t().contiguous().t()": 0.04},
        "y": {"{}.detach()": 0.1},
        "w": {"{}.detach()": 0.1, "inference({})": 0.05},
    }
    return next((text for text, p in odds.get(name, {}).items() if chooser.random() < p), "{}")


def _makers(chooser, number, stage, is_long):
    is_odd = chooser.random() < (0.6 if is_long else 0.25 if number else 0.1)
    nodes = chooser.choice([1, 2, 3, 4, 5, 5] if is_odd else [4, 5, 6])
    edges = chooser.choice([0, 1, 1, 2, 3, 4] if is_odd else [7, 11, 19])
    picked = chooser.choice([0, 1, 1, edges // 2, edges // 2, edges])
    return {
        **dict.fromkeys(["x", "y"], f"leaf({nodes})"),
        **dict.fromkeys(["features", "memory"], f"rows({nodes})"),
        **dict.fromkeys(["source", "target"], f"ids({nodes}, {edges})"),
        "w": f"leaf({edges})",
        "labels": f"rows({edges}).sigmoid()",
        "mask": f"picks({edges}, {picked})",
        "k": f"{2 - stage}",
        "rate": f"{0.5 + stage}",
        "log": "[]",
        "batch": f"{{'x': leaf({nodes})}}",
        "data": f"typed_graph(rows({nodes}))",
    }


def _train(chooser, model, call):
    lines, results = [f"r = {call}"], [f"r[{key!r}]" for key in model.results]
    lines += _meddle(chooser, model, results)
    if chooser.random() < 0.2:
        lines.append(Risk(f"s = {call}", "s = r"))
        results.append(f"s[{chooser.choice(model.results)!r}]")
    results += ["model.extra"] * ("extra" in model.layers) + ["*log"] * ("log" in model.inputs)
    chooser.shuffle(results)
    sources = ", ".join([*(n for n in "xyw" if n in model.inputs), "*model.parameters()"])
    some = ", ".join(results[: chooser.randint(1, len(results))])
    every = ", ".join(results)
    match chooser.choices(["all", "some", "apart", "twice", "grad", "second"], [4, 2, 3, 1, 1, 3]):
        case ["all"]:
            return [*lines, f"backward({every})"]
        case ["some"]:
            return [*lines, f"backward({some})"]
        case ["apart"]:
            calls = [Risk(f"backward({r})", f"backward({r}, retain_graph=True)") for r in results]
            return lines + calls
        case ["twice"]:
            first = f"backward({some}, retain_graph=True)"
            return [*lines, first, *_meddle(chooser, model, []), f"backward({every})"]
        case ["grad"]:
            return [*lines, Risk(f"g = gradients([{some}], [{sources}])")]
    first = Risk(f"g = gradients([{every}], [{sources}], create_graph=True)", "g = ()")
    last = Risk(f"backward(*g, {some})" if chooser.random() < 0.5 else "backward(*g)")
    return [*lines, first, *_meddle(chooser, model, []), last]


def _meddle(chooser, model, results):
    """What happens between a call and its backward pass."""
    tensors = [name for name in ("x", "y", "w", "features", "memory") if name in model.inputs]
    tensors += [f"model.{name}.weight" for name in TABLES if name in model.layers]
    tensors += [f"model.{name}" for name in ("weight", "total") if name in model.layers]
    risks = []
    for tensor in tensors + results:
        if chooser.random() < 0.3:
            routes = ["{}.data.mul_(-2)", "{}.data.mul_(-2)", "with torch.no_grad(): {}.add_(1)"]
            routes += ["with torch.inference_mode(): {}.add_(1)"] * (tensor in ("features", "w"))
            routes += ["{}.relu_()", "{}.add_(1)"] * (tensor in results)
            risks.append(chooser.choice(routes).format(tensor))
    for index in ("source", "target", "mask"):
        # Not after a backward pass, since eager's sparse gradient shares its index's memory.
        if index in model.inputs and chooser.random() < 0.1 and results:
            risks.append(f"{index}.data.zero_()")
    for result in results:
        if chooser.random() < 0.2:
            risks.append(f"hook({result}, notes[{result[2:-1]}])")
        if chooser.random() < 0.05:
            risks.append(f"{result}.retain_grad()")
    chooser.shuffle(risks)
    return [Risk(text) for text in risks]


def _fail(chooser, model, call):
    """A call on bad input, which eager's failing op meets before it has written anything.

    So it is the first entry, and the lowest for `max_norm`, which goes through the ids in order.
    """
    if not (names := [name for name in ("source", "target", "labels") if name in model.inputs]):
        return []
    name, value = chooser.choice(names), -9 if "padded" in model.layers else 9
    flaw = f"{name} = spoiled({name}, {value})"
    return [flaw, f"with raising(notes['bad call']): {call}", "seed(0)"]
