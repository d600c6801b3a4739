"""The schedules that the three printers of C can print."""

from __future__ import annotations

from collections.abc import Iterable

from xdsl.ir import Operation

from idxc.codegen.limits import ANYWHERE, StageLimits
from idxc.codegen.printer import KernelInfo, constant_of
from idxc.dialects import schedule as sched
from idxc.dialects.schedule import accumulator_of, axis_of, element_of, fixed_axes

BUNDLE = 4  # rows, which bundles.h transposes
MAX_ROOM = 1 << 15  # the elements of a tile or a chunk, whose arrays are on the stack
MAX_AHEAD = 64  # the places for which a plan's order is padded
_ROW = "( feature)*"


def require_printable(kernel: KernelInfo) -> None:
    kinds = [stage.kind if stage.when == "always" else "shortcut" for stage in kernel.stages]
    for number, stage in enumerate(kernel.stages):
        _Limits.require(stage, kinds[number] not in kinds[:number], "after another of its kind")
        has_cells = stage.when in ("short", "unsorted") or kernel.op.keyed
        limits = _Bundles if stage.when == "bundled" else _Cells if has_cells else _Tasks
        limits(kernel, stage).check()


def block_of_bundles(kernels: Iterable[KernelInfo]) -> int:
    """The one length of all `sched.tiles` in a file, or 0 if it has no bundles."""
    tiles = [op for kernel in kernels for op in sched.inside(kernel.op, sched.TilesOp)]
    for op in tiles:
        _Limits.require(op, op.tile == tiles[0].tile, "of two lengths in one launch")
    return tiles[0].tile if tiles else 0


class _Limits(StageLimits):
    """What `ScalarPrinter` needs, in every kind of stage."""

    TARGET = "cpu"

    def __init__(self, kernel: KernelInfo, stage: sched.StageOp) -> None:
        self.features = stage.features
        super().__init__(kernel, stage)
        self.parallel: sched.ParallelOp | None = self.first_of("parallel")
        self.is_tiled = bool(self.parallel and self.parallel.tile)
        self.in_lanes = not self.features and kernel.segment < 0 <= kernel.entry
        self.vector = (self.features or [kernel.entry if self.in_lanes else -1])[-1]

    def word_of(self, op: Operation) -> str:
        if isinstance(op, sched.LoadOp) and op.column >= 0:
            return "carried"
        if not isinstance(op, sched.ForOp) or op.final:
            return super().word_of(op)
        if len(op.axes) == 1 and op.axes[0] in self.features:
            return "feature"
        return self.word_of_loop(op.axes) or "for"

    def word_of_loop(self, axes: tuple[int, ...]) -> str | None:
        kernel = self.kernel
        entries = (kernel.segment, kernel.entry) if kernel.has_plan else (kernel.entry,)
        if axes == entries:
            return "entries"
        return "each_segment" if axes == (kernel.segment,) else None

    def check(self) -> None:
        stage, roles = self.stage, self.kernel.roles
        self.require(stage, not stage.padded, "with `padded`")
        are_rows = all(roles[axis] in ("outer", "feature") for axis in self.features)
        self.require(stage, are_rows, "with a segment or an entry axis in 'features'")
        for op in self.all_of("parallel"):
            fits = all(roles[a] in ("outer", "feature") and a not in self.features for a in op.axes)
            self.require(op, fits, "over entries, segments or the stage's 'features'")
        for op in self.all_of("piece"):
            self.require(op, not (self.is_tiled or self.kernel.op.merged), "with tiles or 'merged'")
        for op in sched.inside(stage, sched.ForOp):
            self._check_loop(op)
        self._check_stores()
        if self.kernel.op.merged:
            self._check_merged()

    def check_room(self) -> None:
        if self.parallel and self.is_tiled:
            fits = self.features == (self.parallel.along,) and self.parallel.tile <= MAX_ROOM
            unless = f"unless its tiles go along the one axis in 'features', up to {MAX_ROOM}"
            self.require(self.parallel, fits, unless)
        else:
            is_static = all(self.kernel.widths[axis] for axis in self.features)
            self.require(self.stage, is_static, "whose 'features' have neither a width nor tiles")

    def vector_loop_around(self, op: Operation) -> sched.ForOp | None:
        loops = (each for each in sched.scopes_around(op) if isinstance(each, sched.ForOp))
        return next((loop for loop in loops if loop.axes == (self.vector,)), None)

    def _check_loop(self, op: sched.ForOp) -> None:
        self.require(op, fixed_axes(op).isdisjoint(op.axes), "over an axis that is already fixed")
        if self.word_of(op) == "feature":
            is_next = self.nests[op].count("feature") == self.features.index(op.axes[0])
            self.require(op, is_next, "out of the order of 'features'")
        if op.vector:
            for inner in sched.inside(op, sched.CheckOp | sched.ForOp | sched.AccumulatorOp):
                self.require(inner, inner is op, "in a loop with 'vector'")
        if op.lanes and op.axes == (self.vector,):
            is_changed = self.is_tiled or self.kernel.op.merged
            self.require(op, not is_changed, "with 'lanes', and with tiles or 'merged'")

    def check_arrays(self) -> None:
        for op in self.all_of("array"):
            fits = op.axes == (self.vector,) and not self.vector_loop_around(op)
            fits = fits and (not self.in_lanes or "chunks" in self.nests[op])
            self.require(op, fits, "unless it is a row along the innermost loop")

    def check_accumulators(self, cells: sched.Axes) -> None:
        """Each has `cells`, and perhaps the features too."""
        for op in self.all_of("accumulator"):
            free = sched.Axes(op.axes) - fixed_axes(op)
            is_row = not op.lanes and not set(self.features).isdisjoint(op.axes)
            fits = free == cells.union(self.features if is_row else ())
            self.require(op, fits and not self.vector_loop_around(op), "with these axes here")
            users = [use.operation for use in op.array.uses]
            is_folded = any(isinstance(user, sched.FoldOp) for user in users)
            self.require(op, is_folded or not op.lanes, "with 'lanes' and no sched.fold")
            self.require(op, op.kind != "last" or not op.lanes, "of `last` in 'lanes'")
            for user in users:
                loop = self.vector_loop_around(user)
                if isinstance(user, sched.MergeOp):
                    self.require(user, not op.lanes, "into 'lanes'")
                elif isinstance(user, sched.AccumulateOp) and op.lanes:
                    lanes = loop.lanes if loop else 0
                    used = min(lanes, self.kernel.widths[self.vector] or lanes)
                    self.require(user, 0 < used <= op.lanes, "unless its loop has those 'lanes'")
                elif isinstance(user, sched.AccumulateOp) and loop:
                    self.require(user, is_row, "in the innermost loop, into a single cell")

    def _check_stores(self) -> None:
        repeats = self.is_tiled and self.stage.when != "bundled" and self.parallel.repeats_last  # type: ignore[union-attr]
        streaming = set[object]()
        for op in self.all_of("store"):
            loop = self.vector_loop_around(op)
            self.require(op, not op.atomic, "with `atomic`")
            self.require(op, loop or not repeats, "outside the loop that has 'repeats_last'")
            if op.streams:
                is_run = self.features and loop and op.parent is loop.body and op.at
                is_run = is_run and op.at[-1] is op.parent.args[0]
                is_run = is_run and not any(op.parent.is_ancestor(at.owner) for at in op.at[:-1])
                self.require(op, is_run, "with 'streams', unless its loop writes a whole run")
                is_alone = (where := (op.parent_op().parent, op.buffer)) not in streaming
                is_alone = is_alone and not (repeats or self.kernel.op.in_place)
                self.require(op, is_alone, "with 'streams', where an element is met twice")
                streaming.add(where)

    def _check_merged(self) -> None:
        """The merged axes and the last must be one long axis to every op."""
        kernel, last = self.kernel, len(self.kernel.roles) - 1
        axes = (last, *kernel.op.merged)
        fits = axes == tuple(range(last, last - len(axes), -1)) and self.vector == last
        fits = fits and {kernel.segment, kernel.entry}.isdisjoint(axes)
        general = next(stage for stage in kernel.stages if stage.when == "always")
        was_tiled = any(op.tile for op in sched.inside(general, sched.ParallelOp))
        fits = fits and self.is_tiled == was_tiled and self.stage.when != "bundled"
        fits = fits and (self.is_tiled or set(axes) <= set(self.features))
        self.require(kernel.op, fits, "with these axes 'merged'")
        for loop in self.all_of("parallel", "feature"):
            for use in (use for a, at in loop.positions.items() if a in axes for use in at.uses):
                op = use.operation
                is_plain = isinstance(op, sched.AccessOp) and use.index <= len(op.coordinates)
                along = list(map(axis_of, op.coordinates)) if is_plain else []
                is_plain = isinstance(op, sched.PrefetchOp) or all(
                    along.count(a) == 1 for a in axes
                )
                self.require(op, is_plain, "where it tells 'merged' axes apart")
        for op in self.all_of("accumulate"):
            has_all = set(axes) <= set(accumulator_of(op.array).axes)
            self.require(op, has_all or "feature" not in self.nests[op], "over 'merged' axes")


class _Tasks(_Limits):
    def word_of_loop(self, axes: tuple[int, ...]) -> str | None:
        return "entries" if axes == (self.kernel.entry,) else None

    def check(self) -> None:
        chunk, stage = "parallel segments chunks", self.stage
        body = f"parallel( parallel| segments( chunks( entries)?)?)?{_ROW}"
        anywhere = "feature store accumulator accumulate fold array read write ahead prefetch"
        self.require_places(
            {
                **dict.fromkeys([*anywhere.split(), "segment_size"], body),
                "piece": ANYWHERE,
                "parallel": "(parallel)?",
                "segments": "parallel",
                "chunks": "parallel segments",
                "entries": chunk,
                "carried": f"{chunk} entries{_ROW}",
                "save": chunk,
                "merge": "parallel segments",
            },
            once=("segments", "chunks", "save", "merge", *["entries"] * (not self.in_lanes)),
            unconditional=("parallel", "segments"),
        )
        self.require(stage, not stage.chunk, "with a 'chunk' of its own")
        if stage.kind == "fix_up":
            is_alike = stage.features == stage.prev_op.features  # type: ignore[union-attr]
            self.require(stage, is_alike, "with other 'features' than its main stage")
        self._check_sharing()
        super().check()
        self.check_room()
        self.check_arrays()
        self.check_accumulators(sched.Axes())
        for op in self.all_of("accumulator") if self.in_lanes else ():
            self.require(op, "entries" not in self.nests[op], "inside the loop over entries")
        self._check_prefetches()

    def _check_sharing(self) -> None:
        inner = [*self.all_of("parallel")[1:], *self.all_of("segments")]
        for op in inner:
            is_only = op is inner[0] and op.parent_op() is self.parallel
            self.require(op, is_only, "beside another loop that threads share")
            if isinstance(op, sched.ParallelOp):
                self.require(
                    op, len(op.axes) == 1 and not op.tile, "inside another, with these axes"
                )
            else:
                self.require(op, not op.merged, "with `merged`")
                self.require(op, op.chunk <= MAX_ROOM, f"with a chunk above {MAX_ROOM}")
            for store in self.all_of("store"):
                self.require(store, op.is_ancestor(store), f"outside the stage's {op.name}")

    def _check_prefetches(self) -> None:
        kernel = self.kernel
        for op in self.all_of("ahead"):
            if kernel.entry in op.axes:
                pair = () if kernel.has_plan else (kernel.entry - 1, kernel.entry)
                fits = op.axes in ((kernel.entry,), pair) and 0 < op.steps <= MAX_AHEAD
                fits = fits and not self.in_lanes
            else:
                fits = len(op.axes) == 1
            self.require(op, fits, "by these steps along these axes")
        for op in self.all_of("prefetch"):
            self.require(op, kernel.has_plan or op.column < 0, "with a 'column' and no plan")
            self.require(op, 0 < op.bytes <= MAX_ROOM, f"of no bytes, or of more than {MAX_ROOM}")
        for op in self.all_of("carried"):
            moving = [at for at in op.coordinates if constant_of(at) is None]
            axes = [getattr(at.owner, "axes", (axis_of(at),)) for at in moving]
            fits = kernel.has_plan and axes == [(kernel.entry,)]
            self.require(op, fits, "with a 'column', unless it reads a plan's entry")


class _Cells(_Limits):
    def check(self) -> None:
        kernel, stage = self.kernel, self.stage
        suits = kernel.has_plan if stage.when == "unsorted" else kernel.op.keyed
        self.require(stage, suits and kernel.segment >= 0, f"`when {stage.when}` in this kernel")
        if kernel.has_plan:
            top, entries, loops = "", "entries", ["entries", "each_segment"]
            delivery = "each_segment"
        else:
            top, entries = "parallel", "parallel entries in_segment"
            delivery, loops = f"{top} each_segment", [top, "entries", "in_segment", "each_segment"]
        places = {
            **dict.fromkeys(("accumulator", "entries", "each_segment"), top),
            **dict.fromkeys(("feature", "array", "read", "write"), f"({entries}|{delivery}){_ROW}"),
            "piece": ANYWHERE,
            "accumulate": entries + _ROW,
            "store": delivery + _ROW,
        }
        if kernel.op.keyed:
            places |= {"parallel": "", "in_segment": "parallel entries"}
        if stage.chunk:
            places["segment_size"] = delivery + _ROW
        self.require_places(places, once=loops, unconditional=loops)
        self.require_some(*loops)
        self.require_last(self.first_of("each_segment"))
        self.require(stage, stage.chunk or kernel.op.keyed, "`when unsorted` with no 'chunk'")
        self.require(stage, not self.is_tiled, "of this kind with tiles")
        for op in self.all_of("accumulator"):
            self.require(op, not op.lanes, "with 'lanes' in this kind of stage")
        super().check()
        self.check_room()
        self.check_arrays()
        self.check_accumulators(sched.Axes([kernel.segment]))


class _Bundles(_Limits):
    def __init__(self, kernel: KernelInfo, stage: sched.StageOp) -> None:
        self.row = next((op.along for op in sched.inside(stage, sched.ParallelOp)), -1)
        super().__init__(kernel, stage)

    def word_of(self, op: Operation) -> str:
        if isinstance(op, sched.ForOp) and op.axes == (self.row,) and not op.final:
            return "lanes" if op.vector else "rows"
        if isinstance(op, sched.TilesOp):
            role = "feature" if op.along in self.features else self.kernel.roles[op.along]
            return f"{role}_tiles".replace("feature_", "")
        return super().word_of(op)

    def check(self) -> None:
        self.require_some("parallel")
        assert self.parallel
        self.require_last(self.parallel)
        is_bundle = self.parallel.tile == BUNDLE and self.kernel.roles[self.row] == "outer"
        is_bundle = is_bundle and self.row not in self.features
        self.require(self.parallel, is_bundle, f"`when bundled`, but in tiles of {BUNDLE} rows")
        if self.kernel.has_plan:
            self._check_scatter()
        else:
            self._check_gather()
        for op in sched.inside(self.stage, sched.TilesOp):
            self.require(op, op.tile <= MAX_ROOM // BUNDLE, f"above {MAX_ROOM // BUNDLE}")
        for op in self.all_of("rows"):
            stores = op.repeats_last and any(sched.inside(op, sched.StoreOp))
            self.require(op, not stores, "with 'repeats_last' around a store")
        super().check()

    def _check_gather(self) -> None:
        fits = len(self.features) == 1 and self.kernel.entry < 0
        self.require(self.stage, fits, "`when bundled` with these axes")
        row = "parallel tiles rows"
        self.require_places(
            {
                "parallel": "",
                **dict.fromkeys(("table", "tiles"), "parallel"),
                **dict.fromkeys(("lookup", "rows"), "parallel tiles"),
                **dict.fromkeys(("array", "feature"), f"({row})?"),
                **dict.fromkeys(("read", "write"), f"({row} )?feature"),
                "store": row + _ROW,
            },
            once=("parallel",),
            unconditional=("parallel", "table", "lookup"),
        )
        self.require_some("tiles")
        self.check_arrays()
        for op in self.all_of("table"):
            fits = op.axes == (self.row,) and isinstance(op.length.owner, sched.SizeOp)
            fits = fits and element_of(op.table).itemsize == 4 and op.first.guard is None
            self.require(op, fits, "but of whole rows, with 4 bytes to an element")
        looked_up = {op.keys for op in self.all_of("lookup")}
        for op in self.all_of("write"):
            is_key = isinstance(op.value.owner, sched.CheckOp) and op.array in looked_up
            is_shared = not self.nests[op.array.owner]
            self.require(op, is_key or not is_shared, "for all rows, but of a lookup's indices")

    def _check_scatter(self) -> None:
        kernel = self.kernel
        fits = self.stage.chunk and not self.features
        self.require(self.stage, fits, "`when bundled` with 'features', or with no 'chunk'")
        adding, storing = "parallel entry_tiles", "parallel segment_tiles"
        delivery = f"{storing} rows each_segment"
        self.require_places(
            {
                "parallel": "",
                **dict.fromkeys(
                    ("accumulator", "fold", "entry_tiles", "segment_tiles"), "parallel"
                ),
                **dict.fromkeys(("rows", "transpose"), f"{adding}|{storing}"),
                "array": adding,
                "entries": f"{adding}( rows)?",
                "write": f"{adding} rows entries",
                "lanes": f"{adding} entries",
                "accumulate": f"{adding} entries lanes",
                "each_segment": f"{storing} rows",
                "read": f"{adding} entries lanes|{delivery}",
                **dict.fromkeys(("store", "segment_size"), delivery),
            },
            once=("parallel",),
            unconditional=("parallel",),
        )
        self.require_some("entry_tiles")
        for op in self.all_of("lanes"):
            self.require(op, not op.body.args[0].first_use, "with 'vector', whose row is used")
        for op in self.all_of("array"):
            self.require(op, op.axes == (self.row, kernel.entry), "with these axes here")
        for op in self.all_of("accumulator"):
            fits = sched.Axes(op.axes) - fixed_axes(op) == {self.row, kernel.segment}
            is_folded = any(isinstance(use.operation, sched.FoldOp) for use in op.array.uses)
            self.require(op, fits and is_folded and not op.lanes, "but of whole rows, and folded")
        for op in self.all_of("read"):
            self.require(op, isinstance(op.array.owner, sched.TransposeOp), "with no transposition")
        for op in self.all_of("transpose"):
            source = sched.ArrayOp if self.nests[op] == adding else sched.AccumulatorOp
            self.require(op, isinstance(op.array.owner, source), f"here, but of a {source.name}")
