"""Colours the seeded elements, and finds where in the matrix each compressed value belongs."""

from __future__ import annotations

import ctypes
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from xdsl.ir import SSAValue

from idxc.autodiff.functions import ancestors
from idxc.codegen.text import packaged_text
from idxc.jit.sparsity.cut import NOWHERE, Term, sources_of, terms_of
from idxc.jit.sparsity.linear import Integers, Linear
from idxc.jit.sparsity.pattern import Propagation, incidence
from idxc.runtime.cpu.toolchain import load_library


@dataclass(frozen=True)
class Colouring:
    seeds: dict[SSAValue, Integers]  # each element's colour
    terms: list[Term]
    # For each element of a term, a row of `columns`, which has the column of each colour.
    sets: list[Integers]
    columns: Integers
    matrix: Any  # the pattern, with sorted indices

    @property
    def count(self) -> int:
        return int(self.columns.shape[1])

    def slots(self, first: int, width: int) -> Integers:
        """Among the matrix's values, for these colours of each element of each term."""
        matrix, found = self.matrix, []
        rows = np.repeat(np.arange(matrix.shape[0]), np.diff(matrix.indptr))
        keys, window = rows * matrix.shape[1] + matrix.indices, self.columns[:, first:][:, :width]
        window = np.pad(window, [(0, 0), (0, width - window.shape[1])], constant_values=NOWHERE)
        for term, sets in zip(self.terms, self.sets, strict=True):
            columns, own = window[sets.ravel()], term.rows.reshape(-1, 1)
            slots = np.searchsorted(keys, own * matrix.shape[1] + columns)
            found.append(np.where((columns >= 0) & (own >= 0), slots, NOWHERE).ravel())
        return np.concatenate(found)


def colour(linear: Linear) -> Colouring:
    shape = math.prod(linear.shape(linear.result)), math.prod(linear.shape(linear.seed))
    if not (terms := [term for term in terms_of(linear) if term.rows.size]):
        return Colouring({}, [], [], np.empty((0, 0), int), sparse.csr_array(shape, dtype=bool))
    sources = sources_of(linear)
    middle, reached = ancestors([term.value for term in terms], sources.__contains__)
    sources = {value: columns for value, columns in sources.items() if value in reached}
    propagation = Propagation(linear, sources)
    propagation.run(op for op in linear.ops if op in middle)

    tables, sets, start = [], [], 0
    for term in terms:
        found = propagation.sets[term.value]
        ids = np.broadcast_to(found.ids, term.rows.shape)
        is_used = np.bincount(ids[term.rows >= 0], minlength=found.table.shape[0]) > 0
        tables.append(found.table[np.flatnonzero(is_used)])
        sets.append(np.asarray(start + np.maximum(np.cumsum(is_used) - 1, 0)[ids]))
        start += tables[-1].shape[0]
    copied = np.concatenate([columns.ravel() for columns in sources.values()])
    nodes, node_columns, table = _merged(sparse.vstack(tables, "csr"), copied)
    colours = _greedy(table)

    by_colour = np.full((start + 1, colours.max(initial=-1) + 1), NOWHERE)
    entries = table.tocoo()
    by_colour[entries.row, colours[entries.col]] = node_columns[entries.col]
    in_sets = incidence(entries.row, node_columns[entries.col], (start + 1, shape[1]))
    pairs = zip(terms, sets, strict=True)
    live = [(term.rows[term.rows >= 0], own[term.rows >= 0]) for term, own in pairs]
    rows, owners = map(np.concatenate, zip(*live, strict=True))
    matrix = incidence(rows, owners, (shape[0], start + 1)) @ in_sets
    matrix.sort_indices()
    ends = np.cumsum([columns.size for columns in sources.values()])
    pieces = zip(sources.items(), np.split(colours[nodes], ends), strict=False)
    seeds = {value: piece.reshape(columns.shape) for (value, columns), piece in pieces}
    return Colouring(seeds, terms, sets, by_colour, matrix)


def _merged(table: Any, copied: Integers) -> tuple[Integers, Integers, Any]:
    """Copies of one column that meet in the same part of the program are seeded as one.

    Gives each element's node, each node's column, and the table over nodes.
    """
    sets, elements = table.shape
    entries, size = table.tocoo(), sets + elements
    graph = incidence(entries.row + np.int64(elements), entries.col, (size, size))
    parts = connected_components(graph, directed=False)[1][:elements].astype(np.int64)
    span = copied.max(initial=0) + 2
    keys, nodes = np.unique(parts * span + copied + 1, return_inverse=True)
    return nodes, keys % span - 1, incidence(entries.row, nodes[entries.col], (sets, len(keys)))


def _greedy(table: Any) -> Integers:
    by_columns, count = table.tocsc(), table.shape[1]
    arrays = [table.indptr, table.indices, by_columns.indptr, by_columns.indices]
    arrays = [array.astype(np.int64) for array in arrays]
    colours, taken = np.full((2, count + 1), NOWHERE, np.int64)
    function = load_library(packaged_text(__package__, "colouring.c")).idxc_colour
    function(ctypes.c_int64(count), *(array.ctypes for array in (*arrays, colours, taken)))
    found: Integers = colours[:count]
    return found
