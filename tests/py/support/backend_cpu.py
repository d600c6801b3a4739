"""The C emitter, for test_emitters.py."""

from harness import Backend

from idxc.targets import find_target


def backends():
    return [Backend("cpu", find_target("cpu"))]
