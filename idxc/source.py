"""Reads modules. Whatever is wrong with the input becomes an `InvalidModuleError` with a place."""

from __future__ import annotations

import json
import os
import re
import sys
from bisect import bisect
from itertools import islice
from typing import TypeVar

from xdsl.dialects.builtin import LocationAttr, ModuleOp, NoneAttr, TensorType, UnknownLoc
from xdsl.ir import Attribute, Operation, SSAValue, TypeAttribute
from xdsl.parser import Parser, ParserState, UnresolvedOperand
from xdsl.utils.exceptions import ParseError
from xdsl.utils.lexer import Input, Span, Token
from xdsl.utils.mlir_lexer import MLIRLexer, MLIRToken, MLIRTokenKind

from idxc.dialects.context import make_context
from idxc.dialects.fields import defined_value
from idxc.dialects.inference import name_sizes
from idxc.dialects.locations import location
from idxc.dialects.types import DimsAttr
from idxc.dialects.verifier import InvalidOpError, verify_type
from idxc.errors import InvalidModuleError
from idxc.limits import MAX_FILE_BYTES, MAX_NESTING, MAX_OPS, MAX_RANK

_Type = TypeVar("_Type", bound=Attribute)

_COMMENT_OR_STRING = r'//[^\n]*+|"(?:[^"\\\n]++|\\.)*+"?'
_LONG_SHAPE = rf"<(?:\s*+[\d?]++\s*+x){{{MAX_RANK + 1}}}"
_BRACKETS = re.compile(
    rf"{_COMMENT_OR_STRING}|->|(?P<rank>{_LONG_SHAPE})|(?P<open>[(\[{{<])|(?P<close>[)\]}}>])"
)
_OP_NAMES = re.compile(r"//[^\n]*+|(?<![#!\w.])((?:idx|sched|func)\.)")
# Attributes that no idx op takes, and that a few characters can make enormous.
_FOREIGN_ATTRIBUTES = {"dense", "dense_resource", "sparse", "opaque", "affine_map", "affine_set"}
_WIDE_INTEGER = re.compile(r"[su]?i\d{3,}")
_SHOWN_COLUMNS = 160


def read_module(path: str | os.PathLike[str]) -> ModuleOp:
    """Read a file, or standard input if the path is `-`."""
    return parse_module(read_text(path), display_name(path))


def display_name(path: str | os.PathLike[str]) -> str:
    return "<stdin>" if os.fspath(path) == "-" else os.fspath(path)


def read_text(path: str | os.PathLike[str]) -> str:
    name = display_name(path)
    try:
        if os.fspath(path) == "-":
            if sys.stdin is None:
                raise ValueError("it is closed")
            data = sys.stdin.buffer.read(MAX_FILE_BYTES + 1)
        else:
            with open(path, "rb") as file:
                data = file.read(MAX_FILE_BYTES + 1)
    except (OSError, ValueError) as error:
        raise InvalidModuleError(_unreadable(name, error)) from None
    _check_length(len(data), name)
    return _decode(data, name)


def _unreadable(name: str, error: Exception) -> str:
    if "func.func" in name and "{" in name:
        return "<string>: error: this is a module's text: write it to a file, and give the path"
    cause = error.strerror if isinstance(error, OSError) else error
    if os.path.isfile(os.path.join(name, "manifest.json")):
        cause = "it is a compiled folder, which only `idxc run` and idxc.load take"
    return f"{_printable(name)}: error: cannot read it: {cause}"


def parse_module(text: str, name: str = "<string>") -> ModuleOp:
    """A verified module, in which every dynamic size has a name."""
    _check_length(len(text), name)
    text = text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")
    parser = None
    try:
        _check_limits(text, name)
        parser = _Parser(text, name)
        module = parser.parse_whole_file()
    except InvalidModuleError:
        raise
    except ParseError as error:
        raise _located(text, name, error.span.start, error.msg) from None
    except Exception as error:  # on some malformed input, xDSL lets any kind of exception out
        complaint = str(error).partition("\n")[0] or "this is not valid here"
        raise _located(text, name, parser.previous if parser else 0, complaint) from None
    try:
        name_sizes(module)
    except InvalidOpError as error:
        raise _located(text, name, parser.starts.get(error.op, 0), str(error)) from None
    return module


def _check_length(length: int, name: str) -> None:
    if length > MAX_FILE_BYTES:
        limit = f"{MAX_FILE_BYTES >> 20} MiB"
        raise InvalidModuleError(f"{name}: error: the file is larger than the limit of {limit}")


def _decode(data: bytes, name: str) -> str:
    if data.startswith(b"ML\xefR"):
        raise InvalidModuleError(f"{name}: error: this is MLIR bytecode: print it with mlir-opt")
    # A comment in a legacy code page does no harm; anywhere else the parser rejects U+FFFD.
    text = data.decode(json.detect_encoding(data), errors="replace")
    if "\0" in text:
        raise InvalidModuleError(f"{name}: error: this is a binary file, not the text of a module")
    return text


def _check_limits(text: str, name: str) -> None:
    """A scan that is far quicker than parsing, so that a refusal is prompt."""
    op_names = (match for match in _OP_NAMES.finditer(text) if match[1])
    for match in islice(op_names, MAX_OPS, MAX_OPS + 1):
        raise _located(text, name, match.start(), f"more ops than the limit of {MAX_OPS:,}")
    depth = 0
    for match in _BRACKETS.finditer(text):
        if match.lastgroup == "rank":
            raise _located(text, name, match.start(), f"the rank is above the limit of {MAX_RANK}")
        depth = max(0, depth + (match.lastgroup == "open") - (match.lastgroup == "close"))
        if depth > MAX_NESTING:
            complaint = f"brackets nest deeper than the limit of {MAX_NESTING}"
            raise _located(text, name, match.start(), complaint)


def _printable(text: str) -> str:
    return "".join(c if c.isprintable() else " " if c == "\t" else "?" for c in text)


def _located(text: str, name: str, position: int, complaint: str) -> InvalidModuleError:
    """`file:line:col`, the cause, and the line with a caret."""
    position = min(position, len(text.rstrip()))
    start = text.rfind("\n", 0, position) + 1
    number, column = text.count("\n", 0, start) + 1, position - start
    skipped = column - _SHOWN_COLUMNS // 2 if column > _SHOWN_COLUMNS - 20 else 0
    line = text[start + skipped : start + skipped + _SHOWN_COLUMNS].partition("\n")[0]
    if len(complaint) > 600:
        complaint = complaint[:600] + "..."
    # A ? keeps the caret in line, but in the complaint it would pass for the module's own.
    complaint = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in complaint)
    return InvalidModuleError(
        f"{name}:{number}:{column + 1}: error: {complaint}\n"
        f"{_printable(line)}\n{' ' * (column - skipped)}^"
    )


class _Lexer(MLIRLexer):
    # xDSL's own pattern takes exponential time on a string that is never closed.
    _unescaped_characters_regex = re.compile(r'"(?:[^"\\\n\v\f]++|\\["nt\\]|\\[0-9A-Fa-f]{2})*+"')
    # Text that is pasted from a page brings Unicode's spaces, and joined files bring their marks.
    _whitespace_regex = re.compile(r"(?://[^\n]*+|[\s\u200b\ufeff]++)*+")

    def _lex_string_literal(self, start_pos: int) -> MLIRToken:
        """Printers escape what is not ASCII, and xDSL would read that back as bytes."""
        if not self._unescaped_characters_regex.match(self.input.content, start_pos):
            complaint = "this string is not closed on its line, or has an unknown escape"
            raise ParseError(Span(start_pos, self.pos, self.input), complaint)
        return Token(MLIRTokenKind.STRING_LIT, super()._lex_string_literal(start_pos).span)


class _Parser(Parser):
    """xDSL's parser, which here also remembers where ops start and refuses forward references."""

    def __init__(self, text: str, name: str) -> None:
        super().__init__(make_context(), "", name)
        self._parser_state = ParserState(_Lexer(Input(text, name)))
        self.starts: dict[Operation, int] = {}
        self._file = os.path.basename(name)
        self._line_starts = [0, *(match.end() for match in re.finditer("\n", text))]
        self.previous = 0  # where the last op, type or attribute began

    def parse_whole_file(self) -> ModuleOp:
        ops: list[Operation] = []
        while (kind := self._current_token.kind) != MLIRTokenKind.EOF:
            if kind in (MLIRTokenKind.HASH_IDENT, MLIRTokenKind.EXCLAMATION_IDENT):
                self._parse_alias()
            else:
                ops.append(self.expect(self.parse_optional_operation, "expected func.func"))
        return ops[0] if len(ops) == 1 and isinstance(ops[0], ModuleOp) else ModuleOp(ops)

    def _parse_alias(self) -> None:
        alias = self._current_token
        self._parse_alias_def()
        value = self.attribute_aliases[alias.text]
        if isinstance(value, TypeAttribute):
            verify_type(value)
        elif not isinstance(value, DimsAttr | UnknownLoc):
            self.raise_error("an alias must name a type, an #idx.dims or a location", alias.span)

    def parse_operation(self) -> Operation:
        start = self.previous = self.pos
        if len(self.starts) > MAX_OPS:
            self.raise_error(f"more ops than the limit of {MAX_OPS:,}")
        op = super().parse_operation()
        self.starts[op] = start
        op.location = location(self._file, bisect(self._line_starts, start))
        return op

    def _get_op_by_name(self, name: str) -> type[Operation]:
        try:
            return super()._get_op_by_name(name)
        except ParseError:
            from difflib import get_close_matches

            known = [op.name for op in self.ctx.loaded_ops]
            hint = "".join(f": did you mean {k}?" for k in get_close_matches(name[:80], known, 1))
            self.raise_error(f"unknown op {name!r}{hint}", self.previous)

    def resolve_operand(self, operand: UnresolvedOperand, type: _Type) -> SSAValue[_Type]:
        value = defined_value(self, operand)
        actual = value.type
        # A use may leave out the names that the definition gives.
        if isinstance(type, TensorType) and isinstance(actual, TensorType):
            is_bare = isinstance(type.encoding, NoneAttr)
            if is_bare and type == TensorType(actual.element_type, actual.get_shape()):
                return value
        if actual != type:
            self.raise_error(f"{operand.span.text} has the type {actual}, not {type}", operand.span)
        return value

    def parse_optional_type(self) -> TypeAttribute | None:
        self._refuse_foreign()
        return super().parse_optional_type()

    def parse_optional_attribute(self) -> Attribute | None:
        self._refuse_foreign()
        return super().parse_optional_attribute()

    def _refuse_foreign(self) -> None:
        self.previous, word = self.pos, self._current_token.text
        if word in _FOREIGN_ATTRIBUTES or _WIDE_INTEGER.fullmatch(word):
            self.raise_error(f"idxc has no use for {word}")

    def parse_optional_location(self) -> LocationAttr | None:
        """Skips it: mlir-opt defines its aliases after their use, and errors point at the text."""
        if not self.parse_optional_keyword("loc"):
            return None
        self.parse_punctuation("(")
        depth = 1
        while depth:
            if self._current_token.kind == MLIRTokenKind.EOF:
                self.raise_error("expected ')' to end the location")
            kind = self._consume_token().kind
            depth += (kind == MLIRTokenKind.L_PAREN) - (kind == MLIRTokenKind.R_PAREN)
        return UnknownLoc()
