"""The NumPy interpreter, which defines what every op means before and after each pass.

Tensors are arrays, sizes are ints, and plans are `Plan`s. NumPy has no bfloat16, so a bf16 tensor
is a float32 array of rounded values. Sums accumulate in float64 and round once.
"""

from idxc.reference.elements import convert, storage_type
from idxc.reference.frame import Plan
from idxc.reference.interpreter import interpret

__all__ = ["Plan", "convert", "interpret", "storage_type"]
