"""The C emitter, for test_emitters.py."""

from harness import Backend

from idxc.targets import find_target


def backends():
    # The forward half of a gradient is nearly the plain function, so a quick run builds only that.
    return [Backend("cpu", find_target("cpu"), is_quick=lambda case, grad: grad == case.grad)]
