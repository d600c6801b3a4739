"""A function's host steps as C, which calls the helpers in handle.c.

Every buffer is dense, so each stride is known from the sizes. That settles now which build of a
kernel a launch needs, and how a GEMM's axes merge.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from idxc.codegen.text import Writer
from idxc.dialects.sizes import (
    Dim,
    dense_strides,
    is_never_negative,
    names_in,
    product,
    render,
    substitute,
)
from idxc.program import artifact
from idxc.program.artifact import Kernel, SizeSlot, Step, TensorSlot, View, views_of
from idxc.runtime.cpu.details import layout_defines, optional_sorts
from idxc.standalone.gemm import symbolic_layout
from idxc.standalone.header import parameters_of
from idxc.standalone.interface import Entry

_INDEX_TYPES = {"uint8": "U8", "int8": "I8", "int16": "I16", "int32": "I32", "int64": "I64"}


@dataclass
class Shared:
    """What the functions of one library have between them."""

    kernels: dict[str, Kernel]
    weight_offsets: dict[int, int]  # by argument
    builds: dict[tuple[str, tuple[str, ...]], str] = field(default_factory=dict)
    site_count: int = 0
    sorts: bool = False

    def table_for(self, kernel: Kernel, defines: Iterable[str] = ()) -> str:
        """The variable that holds this build for each set of instructions."""
        return self.builds.setdefault((kernel.name, (*defines,)), f"kernel{len(self.builds)}")


def c_string(text: str) -> str:
    plain = (
        chr(b) if 32 <= b < 127 and chr(b) not in '"\\?' else f"\\{b:03o}"
        for b in text.encode(errors="replace")
    )
    return f'"{"".join(plain)}"'


class FunctionPrinter:
    def __init__(self, entry: Entry, shared: Shared, out: Writer) -> None:
        self.entry, self.function, self.shared, self.out = entry, entry.function, shared, out
        self.optional = optional_sorts(self.function, shared.kernels)
        self.sites: dict[int, int] = {}
        self.known: dict[str, Dim] = {**entry.fixed_sizes}
        made = (getattr(step, "tensor", None) for step in self.function.steps)
        slots = (*self.function.arguments, *made)
        self.slots = {slot.buffer: slot for slot in slots if isinstance(slot, TensorSlot)}
        for buffer, slot in self.slots.items():
            for axis, stride in enumerate(dense_strides(slot.shape)):
                name = str(artifact.stride_of(buffer, axis))
                self.known[name] = substitute(stride, entry.fixed_sizes)
        # Parameters are p0, p1, ...: the sizes, the inputs, and then the results.
        first = len(entry.sizes) + len(entry.inputs)
        self.results = {f"p{k}": slot for k, slot in enumerate(self.function.results, first)}
        self.inputs = {f"p{k}": slot for k, (_, slot) in enumerate(entry.inputs, len(entry.sizes))}
        self.rooms = {
            n: f"p{k}" for k, n in enumerate(entry.found_sizes, first + len(self.results))
        }
        self.variables = {name: f"p{k}" for k, name in enumerate(entry.sizes)}  # of those known

    def write(self) -> None:
        kinds = [kind for kind, _ in parameters_of(self.entry)]
        declared = "".join(f", {kind} p{k}" for k, kind in enumerate(kinds))
        passed = "".join(f", p{k}" for k in range(len(kinds)))
        name, out = self.entry.name, self.out
        with out.braces(f"\nstatic int steps_of_{name}(handle *h{declared})"):
            self._check()
            self._bind()
            steps = self.function.steps
            last_use = {view.buffer: n for n, step in enumerate(steps) for view in views_of(step)}
            for number, step in enumerate(steps):
                self._step(step)
                for buffer in dict.fromkeys(view.buffer for view in views_of(step)):
                    if last_use[buffer] == number:
                        out.line(f"release(&t[{buffer}]);")
            for parameter, slot in self.results.items():
                if isinstance(slot, SizeSlot):
                    out.line(f"if ({parameter}) *{parameter} = {self._size(slot.size)};")
            out.line("return STATUS_OK;")
        with out.braces(f"\nPUBLIC EXPORT(status) EXPORT({name})(handle *h{declared})"):
            out.line("if (!h) return STATUS_BAD_ARGUMENT;", "h->message[0] = 0;")
            out.line(f"return end_call(h, steps_of_{name}(h{passed}));")

    def _size(self, dim: Dim, is_rough: bool = False, is_room: bool = False) -> str:
        """A rough one is a double, which cannot overflow. A room is what the caller has made."""
        cast, divide = ("(double)", "rough_quotient") if is_rough else ("", "quotient")

        def spell(name: str) -> str:
            is_open = is_room and name in self.rooms
            return cast + (f"room_{self.rooms[name]}" if is_open else self.variables[name])

        return render(substitute(dim, self.known), spell, divide + "({}, {})")

    def _sizes(self, dims: Iterable[Dim]) -> str:
        return ", ".join(map(self._size, dims))

    def _bytes(self, slot: TensorSlot) -> str:
        return self._size(product(slot.shape) * slot.dtype.itemsize)

    def _check(self) -> None:
        add, entry = self.out.line, self.entry
        for number, name in enumerate(entry.sizes):
            add(f"TRY(check_size(h, {c_string(name)}, p{number}));")
        for name, room in self.rooms.items():
            add(f"const int64_t room_{room} = {room} ? *{room} : 0;")
            add(f"TRY(check_size(h, {c_string(name)}, room_{room}));")
        self._check_bytes()
        for slot in self.inputs.values():
            for dim in (dim for dim in slot.shape if not is_never_negative(dim)):
                self._step(artifact.Require(dim, f"the size {dim} is negative"))
        names = [*(name for name, _ in entry.inputs), *entry.results]
        rows = [
            f"{{{c_string(name)}, {p}, {self._size(product(slot.shape), True, True)}, "
            f"{slot.dtype.itemsize}, {int(p in self.results)}}}"
            for name, (p, slot) in zip(names, (self.inputs | self.results).items(), strict=True)
            if isinstance(slot, TensorSlot)
        ]
        if rows:
            add(f"TRY(check_pointers(h, (parameter[]){{{', '.join(rows)}}}, {len(rows)}));")

    def _check_bytes(self, latest: str | None = None) -> None:
        """Of the arrays whose sizes are all known, now that the latest is."""
        views = [view for step in self.function.steps for view in views_of(step)]
        amounts = [product(slot.shape) * slot.dtype.itemsize for slot in self.slots.values()]
        amounts += [product(view.shape) for view in views]
        rough = {"0": None}
        for amount in dict.fromkeys(substitute(amount, self.known) for amount in amounts):
            if {None, *self.variables} >= (names := {None, *names_in(amount)}) and latest in names:
                rough[self._size(amount, is_rough=True)] = None
        self.out.line(f"TRY(check_bytes(h, (double[]){{{', '.join(rough)}}}, {len(rough)}));")

    def _bind(self) -> None:
        self.out.line(f"buffer t[{max(self.slots, default=0) + 1}] = {{0}}, dense;")
        for parameter, given in self.inputs.items():
            self.out.line(f"t[{given.buffer}].data = (char *){parameter};")
        for position, slot in enumerate(self.function.arguments):
            if position in self.entry.weights and isinstance(slot, TensorSlot):
                offset = self.shared.weight_offsets[position]
                self.out.line(f"t[{slot.buffer}].data = weights + {offset};")

    def _allocate(self, slot: TensorSlot, spare: int | None = None) -> None:
        results = (p for p, r in self.results.items() if getattr(r, "buffer", -1) == slot.buffer)
        given, count = next(results, 0), product(slot.shape)
        if given and not self.rooms.keys().isdisjoint(names_in(count)):
            room = self._size(count, is_rough=True, is_room=True)
            self.out.line(f"if ({given} && {self._size(count)} > {room}) return no_room(h);")
        rest = f"{given}, {0 if spare is None else f'&t[{spare}]'}"
        self.out.line(f"TRY(allocate(h, &t[{slot.buffer}], {self._bytes(slot)}, {rest}));")

    def _make_dense(self, made: str, view: View) -> str:
        """Returns the view's type, if it is an index."""
        dtype = self.slots[view.buffer].dtype
        axes = (n for axis in zip(view.shape, view.strides, strict=True) for n in axis)
        layout = f"{len(view.shape)}, (int64_t[]){{{self._sizes([view.offset, *axes])}}}"
        self.out.line(
            f"TRY(make_dense(h, &{made}, &t[{view.buffer}], {dtype.itemsize}, {layout}));"
        )
        return _INDEX_TYPES.get(dtype.torch_name, "")

    def _step(self, step: Step) -> None:
        add = self.out.line
        match step:
            case artifact.Require(margin, message):
                names = self.entry.sizes
                sizes = ", ".join(f"{name} = %lld" for name in names)
                values = "".join(f", (long long)p{k}" for k in range(len(names)))
                form = f"%s (with {sizes})" if names else "%s"
                text = f'"{form}", {c_string(message)}{values}'
                add(f"if ({self._size(margin)} < 0) return fail(h, STATUS_BAD_ARGUMENT, {text});")
            case artifact.Allocate(slot, spare):
                self._allocate(slot, spare)
            case artifact.Reshape(slot, source):
                self._make_dense(f"t[{slot.buffer}]", source)
            case artifact.SegmentIds(slot, offsets, origin):
                self._allocate(slot)
                kind, count = self._make_dense("dense", offsets), self._size(product(offsets.shape))
                ids = f"&t[{slot.buffer}], {self._size(product(slot.shape))}"
                add(f"TRY(segment_ids(h, {ids}, &dense, {kind}, {count}, {c_string(origin)}));")
                add("release(&dense);")
            case artifact.Argsort():
                self._argsort(step)
            case artifact.BindSize():
                self._bind_size(step)
            case artifact.MakePlans(requests):
                for request in requests:
                    self._plan(request)
            case artifact.Launch(name):
                kernel = self.shared.kernels[name]
                (self._gemm if kernel.kind == "gemm" else self._launch)(kernel, step)

    def _argsort(self, step: artifact.Argsort) -> None:
        self.shared.sorts, source = True, step.source
        self._allocate(step.tensor)
        self._make_dense("dense", source)
        arrays = f"dense.data, (int64_t *)t[{step.tensor.buffer}].data, 0"
        sizes = self._sizes([product(source.shape[:-1]), source.shape[-1], step.kept])
        rest = f"SORT_{self.slots[source.buffer].dtype.name.upper()}, {step.descending:d}"
        self.out.line(
            f"if (idx_argsort({arrays}, {sizes}, {rest}, h->threads)) return no_memory(h);"
        )
        self.out.line("release(&dense);")

    def _bind_size(self, step: artifact.BindSize) -> None:
        add, name = self.out.line, str(step.size)
        count = f"((const int64_t *)t[{step.count.buffer}].data)[{self._size(step.count.offset)}]"
        known = self._size(step.size) if step.is_known else -1
        add(f"TRY(check_count(h, {count}, {known}, {c_string(step.origin)}));")
        if not step.is_known:
            variable = self.variables[name] = f"n{len(self.variables)}"
            add(f"const int64_t {variable} __attribute__((unused)) = {count};")
            if room := self.rooms.get(name):
                add(f"if ({room}) *{room} = {variable};")
            self._check_bytes(name)

    def _plan(self, request: artifact.PlanRequest) -> None:
        site = self.sites[request.plan] = self.shared.site_count
        self.shared.site_count += 1
        kind, is_optional = self._make_dense("dense", request.index), request in self.optional
        sizes = self._sizes([product(request.index.shape), request.segments])
        rest = f"{request.wrap:d}, {is_optional:d}, {c_string(request.origin)}"
        self.out.line(f"TRY(make_plan(h, {site}, &dense, {kind}, {sizes}, {rest}));")
        if not is_optional:  # or else kernels may read the index where it lies
            self.out.line("release(&dense);")

    def _site(self, member: artifact.Member) -> int:
        return -1 if member.plan is None else self.sites[member.plan]

    def _launch(self, kernel: Kernel, step: artifact.Launch) -> None:
        numbers = [substitute(n, self.known) for member in step.members for n in member.numbers]
        table = self.shared.table_for(
            kernel, layout_defines(kernel.details["assumptions"], numbers)
        )
        words = ["h->threads", *(f"(int64_t)t[{view.buffer}].data" for view in views_of(step))]
        words += map(self._size, numbers)
        room = f"{len(words)} + {len(step.members)} * PLAN_WORDS"
        members = ", ".join(
            f"{{{self._site(m)}, (const char *[]){{{', '.join(map(c_string, m.origins)) or 0}}}}}"
            for m in step.members
        )
        with self.out.braces():
            self.out.line(f"int64_t words[{room}] = {{{', '.join(words)}}};")
            self.out.line(f"const checks members[] = {{{members}}};")
            self.out.line(
                f"TRY(launch(h, {table}, words, {len(words)}, members, {len(step.members)}));"
            )

    def _gemm(self, kernel: Kernel, step: artifact.Launch) -> None:
        (member,) = step.members
        numbers, places = symbolic_layout(
            kernel, [substitute(n, self.known) for n in member.numbers]
        )
        addresses = [f"t[{member.views[place].buffer}].data" for place in places]
        tensors = f"(char *[4]){{{', '.join(addresses)}}}"
        with self.out.braces(f"if ({self._size(product(member.views[-1].shape))})"):
            self.out.line(f"const int64_t layout[] = {{{self._sizes(numbers)}}};")
            table = self.shared.table_for(kernel)
            self.out.line(f"TRY(multiply(h, {table}, layout, {tensors}, {self._site(member)}));")
