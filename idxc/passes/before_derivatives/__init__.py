"""The rewrites that a function's derivatives should follow, and which therefore come first."""

from __future__ import annotations

from xdsl.dialects.func import FuncOp

from idxc.dialects.sizes import is_never_negative
from idxc.passes.before_derivatives.defer_softmax import with_deferred_softmax
from idxc.passes.before_derivatives.join_lookups import join_lookups
from idxc.passes.move_products import with_moved_products
from idxc.passes.move_products.factors import SizeTest


def rewritten(function: FuncOp, holds: SizeTest = is_never_negative) -> FuncOp:
    """A copy, or `function` itself, which may have changed."""
    function = with_moved_products(with_deferred_softmax(function), holds)
    join_lookups(function, holds)
    return function
