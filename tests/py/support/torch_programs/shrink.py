"""Makes a failing program smaller, for as long as it fails in the same way."""

import re

from torch_programs.compare import eager_allows, find_mismatch


def shrink(source, builds_kernels):
    def symptom(text):
        mismatch = find_mismatch(text, builds_kernels)
        return mismatch and re.sub(r"[a-z]*\d+|\w+\[.*\]", "", mismatch.what)

    wanted = symptom(source)
    for edit in (_drop_rounds, _drop_results, _drop_steps, _drop_results, _drop_statements):
        place = 0
        while place < len(smaller := edit(source)):
            if eager_allows(smaller[place]) and symptom(smaller[place]) == wanted:
                source = smaller[place]
            else:
                place += 1
    return source


def _drop_rounds(source):
    head, *rounds = re.split(r"(?m)^(?=seed\(\d+\)\n(?!model = |torch\.))", source)
    return [head + "".join(rounds[:n] + rounds[n + 1 :]) for n in reversed(range(len(rounds)))]


def _drop_results(source):
    def without(key):
        text = re.sub(rf"(?m)^ +{key}: .*\n", "", source)
        text = re.sub(rf"(?<=[(\[ ])[rs]\[{key}\](, |(?=[)\]]))", "", text)
        return re.sub(rf"(?m)^.*\[{key}\].*\n", "", text)

    return [without(key) for key in re.findall(r"(?m)^ +('\w+'): ", source)]


def _drop_steps(source):
    """What used a step's value gets one of that step's operands, or an earlier value."""
    smaller = []
    for line in reversed(
        [
            *re.finditer(
                r"(?m)^        (?!return|super|\}|self\.\w+ = nn)(\S.*\n(?:            .*\n)*)",
                source,
            )
        ]
    ):
        before, after = source[: line.start()], source[line.end() :]
        smaller.append(before + after)
        if made := re.search(r"\b([ne])\d+(?= = )", line[1]):
            earlier = re.findall(rf"\b({made[1]}\d+) = ", before)
            for other in [*earlier[-1:], "x" if made[1] == "n" else "w"]:
                smaller.append(before + re.sub(rf"(?<!')\b{made[0]}\b", other, after))
    return smaller


def _drop_statements(source):
    lines = source.splitlines(keepends=True)
    needed = r"[ \n]|from |class |seed|(?:model|call|notes|r) = |\w+ = (?:leaf|rows|ids|picks)"
    places = [n for n, line in enumerate(lines) if not re.match(needed, line)]
    return ["".join(lines[:n] + lines[n + 1 :]) for n in reversed(places)]
