"""Reading modules: every spelling of a file reads alike, and every fault gets a located error."""

import io
import math
import random
import re
import shutil
import subprocess
import sys

import pytest
from paths import ROOT, SAVED
from xdsl.printer import Printer

from idxc import limits
from idxc.dialects.base import IdxOp
from idxc.dialects.context import Idx, Sched
from idxc.errors import InvalidModuleError
from idxc.source import parse_module, read_module

GCN = (ROOT / "examples/gcn.mlir").read_text()
MLIR_OPT = shutil.which("mlir-opt") or shutil.which("mlir-opt-22")
KERNELS = """
func.func @kernels(%x: tensor<?x4xf32, #idx.dims<"N">>, %i: tensor<?xi32, #idx.dims<"E">>,
                   %w: tensor<?x4x2xf32, #idx.dims<"N">>) -> (tensor<?x4xf32>, tensor<?x2xf32>) {
  idx.require "N-1" else "no \\"rows\\"\\n"
  %p = idx.plan %i wrap cached origin "caf\u00e9" : !idx.plan<"E", "N">
  %g = idx.group -> tensor<?x4xf32> {
    %y = idx.fused by %p (%n: segment "N", %e: entry "E", %f: feature 4) -> tensor<?x4xf32> {
      %raw = idx.load %i[%e] : i32
      %row = idx.check_index %raw below "N" wrap : i64
      %v = idx.load %x[%row, %f] : f32
      %s = idx.reduce max %v over %e : f32
      idx.store %s to 0[%n, %f]
    }
    idx.yield %y
  }
  %rows = idx.gather %x[%i] axis 0 : tensor<?x4xf32>
  %part = idx.slice %rows axis 1 start 1 step 2 : tensor<?x2xf32>
  %twice = idx.concat %part, %part axis 1 : tensor<?x4xf32>
  %r = idx.segment_reduce add %g[%p], %twice axis 0 : tensor<?x4xf32>
  %m = idx.bmm %rows, %w "ek,skn->en" by %p pairing "es" : tensor<?x2xf32>
  func.return %r, %m : tensor<?x4xf32>, tensor<?x2xf32>
}
"""


def generic(module):
    stream = io.StringIO()
    Printer(stream, print_generic_format=True).print_op(module)
    return stream.getvalue()


def assert_same(module, text):
    assert module.is_structurally_equivalent(parse_module(text))


SPELLINGS = {
    "bom": GCN.encode("utf-8-sig"),
    "utf-16": GCN.encode("utf-16"),
    "utf-16 big-endian": ("\ufeff" + GCN).encode("utf-16-be"),
    "utf-16 with no mark": GCN.encode("utf-16-le"),
    "utf-32": GCN.encode("utf-32"),
    "crlf": GCN.replace("\n", "\r\n").encode(),
    "cr": GCN.replace("\n", "\r").encode(),
    "tabs and no last newline": GCN.replace("  ", "\t").rstrip().encode(),
    "no-break spaces": GCN.replace("  ", "\u00a0\u00a0").encode(),
    "unicode comment": ("// \u56fe\u5377\u79ef \U0001f600 \u2028 ((((\n" + GCN).encode(),
    "cp1252 comment": ("// na\u00efve \u20ac\n" + GCN).encode("cp1252"),
    "short names": ("module {" + GCN.partition('"E">>\n')[2] + "}")
    .replace("!nodes", 'tensor<?x64xf32, #idx.dims<"N">>')
    .replace("!ends", 'tensor<?xi64, #idx.dims<"E">>')
    .replace("func.return", "return")
    .encode(),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_file_reads_alike(spelling, tmp_path, monkeypatch):
    (tmp_path / "m.mlir").write_bytes(SPELLINGS[spelling])
    assert_same(read_module(tmp_path / "m.mlir"), GCN)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(SPELLINGS[spelling])))
    assert_same(read_module("-"), GCN)


@pytest.mark.parametrize("text", [GCN, KERNELS], ids=["gcn", "kernels"])
def test_both_printed_forms_read_back(text):
    module = parse_module(text)
    assert_same(module, str(module))
    assert_same(module, generic(module))


def test_locations_are_skipped_even_when_their_aliases_come_last():
    text = generic(parse_module(GCN)).rstrip() + ' loc(#end)\n#end = loc(callsite("a" at #far))\n'
    assert_same(parse_module(text), GCN)


NUMBERS = [0.1, -0.0, 1e-320, 1e300, 1 / 3, math.inf, -math.inf, math.nan, 2.0**63, -(2**63), 7]
CONSTANTS = (
    "func.func @f() {\n"
    + "".join(f"%c{k} = idx.constant {n:.17e} : tensor<f64>\n" for k, n in enumerate(NUMBERS))
    + "func.return }"
)


def constants_of(text):
    return [repr(op.value) for op in parse_module(text).walk() if isinstance(op, IdxOp)]


def test_constants_keep_their_bits():
    module, wanted = parse_module(CONSTANTS), [repr(float(number)) for number in NUMBERS]
    assert constants_of(str(module)) == constants_of(generic(module)) == wanted


@pytest.mark.skipif(MLIR_OPT is None, reason="mlir-opt is not installed")
@pytest.mark.parametrize("flags", ["", "--mlir-print-op-generic", "--mlir-print-local-scope"])
def test_what_mlir_opt_prints_reads_alike(flags):
    def through_mlir_opt(text):
        command = [MLIR_OPT, "--allow-unregistered-dialect", "--mlir-print-debuginfo"]
        printed = subprocess.check_output(
            command + flags.split(), input=generic(parse_module(text)), text=True
        )
        assert "loc(" in printed
        return printed

    assert_same(parse_module(through_mlir_opt(KERNELS)), KERNELS)
    assert constants_of(through_mlir_opt(CONSTANTS)) == constants_of(CONSTANTS)


def test_a_saved_output_of_mlir_opt_reads_alike():
    """From version 21, with `--mlir-print-debuginfo`. This needs no mlir-opt at hand."""
    saved = read_module(SAVED / "getindex_from_mlir_opt.mlir")
    assert_same(saved, (ROOT / "examples/getindex.mlir").read_text())


def test_what_is_no_files_path_is_named(tmp_path, monkeypatch):
    (tmp_path / "manifest.json").touch()
    monkeypatch.setattr(sys, "stdin", None)
    for path, complaint in [
        (GCN, "^<string>: error: this is a module's text: write it to a file"),
        (tmp_path, "it is a compiled folder"),
        ("a\0b", r"^a\?b: error: cannot read it"),
        ("-", "^<stdin>: error: cannot read it: it is closed"),
    ]:
        with pytest.raises(InvalidModuleError, match=complaint):
            read_module(path)


def test_an_error_shows_its_place():
    with pytest.raises(InvalidModuleError) as caught:
        parse_module(GCN.replace("\n", "\r\n").replace("axes [1]", "axes [2]"), "gcn.mlir")
    heading, line, caret = str(caught.value).split("\n")
    number = GCN[: GCN.index("%weights =")].count("\n") + 1
    assert heading.startswith(f"gcn.mlir:{number}:3: error: idx.broadcast: axis 2 is not in")
    assert line.startswith("  %weights = idx.broadcast")
    assert caret == "  ^"


def test_an_error_on_a_long_line_is_short_and_has_no_escape_codes():
    with pytest.raises(InvalidModuleError) as caught:
        parse_module("func.func @f() {" + " " * 5000 + "\x1b[2J" + " x" * 5000)
    heading, line, caret = str(caught.value).split("\n")
    assert heading.endswith(r"\x1b")
    assert len(line) <= 160 and line[len(caret) - 1 :].startswith("?[2J")


@pytest.mark.parametrize(
    ("contents", "complaint"),
    [
        (b"", "there is no func.func"),
        (b"// only a comment\n", "there is no func.func"),
        (bytes(range(256)) * 4, "error"),
        (b"\x7fELF\x02\x01\x01\x00\x00", "binary file"),
        (b"ML\xefR\x0b\x00", "MLIR bytecode"),
        (GCN.encode("utf-16")[:-301], "error"),
        (None, "cannot read it"),
    ],
    ids=["empty", "comment", "bytes", "elf", "bytecode", "half a character", "missing"],
)
def test_a_bad_file_is_named(contents, complaint, tmp_path):
    if contents is not None:
        (tmp_path / "bad.mlir").write_bytes(contents)
    with pytest.raises(InvalidModuleError, match=f"^{tmp_path}/bad.mlir.*{complaint}"):
        read_module(tmp_path / "bad.mlir")


def test_every_truncation_is_refused():
    for end in range(0, len(KERNELS.rstrip()), 7):
        with pytest.raises(InvalidModuleError, match=r"^cut.mlir:\d+:\d+: error: "):
            parse_module(KERNELS[:end], "cut.mlir")


def of_rank(rank):
    return f"func.func @f(%x: tensor<{'1x' * rank}f32>) {{ func.return }}"


SQUARES = "func.func @f(%x0: tensor<?xf32>) {{ {} return }}".format(
    "".join(
        f'%y{k} = idx.bmm %x{k}, %x{k} "a,b->ab" : tensor<?x?xf32>\n'
        f"%x{k + 1} = idx.reshape %y{k} : tensor<?xf32>\n"
        for k in range(40)
    )
)


def test_the_limits_hold(tmp_path):
    parse_module(of_rank(limits.MAX_RANK))
    with open(tmp_path / "huge.mlir", "wb") as file:
        file.truncate(limits.MAX_FILE_BYTES + 1)
    with pytest.raises(InvalidModuleError, match="larger than the limit of 64 MiB"):
        read_module(tmp_path / "huge.mlir")
    for text, complaint in [
        (of_rank(limits.MAX_RANK + 1), "rank is above the limit of 32"),
        (of_rank(100_000), "rank is above the limit of 32"),
        (SQUARES, "product of more names than the limit of 64"),
        ('!t = !idx.size<"N*99999999999999999999">', "does not fit in 64 bits"),
        ("module {" * 5000, "nest deeper than the limit of 32"),
        ("func.func @f(%x: " + "tuple<" * 5000, "nest deeper than the limit of 32"),
        ("%c = idx.constant 0 : tensor<i8>\n" * (limits.MAX_OPS + 1), "limit of 100,000"),
        ('!t = !idx.size<"' + "(a+b+c+d+e+f+g+h)*" * 40 + '1">', "more than 512 terms"),
        ('!t = !idx.size<"' + "-" * 1900 + 'N">', "is not a size"),
        ("!t = i" + "9" * 12, "no use for"),
        ('!t = !idx.size<"' + "N" * 5000, "string is not closed"),
    ]:
        with pytest.raises(InvalidModuleError, match=complaint):
            parse_module(text)


def test_every_numbered_constraint_has_a_negative_test():
    checks = "".join(path.read_text() for path in (ROOT / "tests/lit").glob("verify_*.mlir"))
    tested = set(re.findall(r"CHECK: error: ((?:idx|sched)\.\w+): .*\((C\d+)\)", checks))
    ops = [*Idx.operations, *Sched.operations]
    for documented in {base for op in ops for base in op.__mro__}:
        names = [op.name for op in ops if issubclass(op, documented)]
        for number in re.findall(r"\b(C\d+):", documented.__doc__ or ""):
            assert any((name, number) in tested for name in names), (documented, number)


_TOKEN = re.compile(r'"[^"\n]*"|[%#!@]?[A-Za-z_][\w.]*|\d+|\S')
_ODD = ["0", "-1", "2", "9" * 19, "1e999", "1.5", '""', '"N//0"', '"\\FF"', "true", "unit", "?"]


def mutants(count, seed):
    """Valid modules, with a few tokens dropped, repeated or swapped for others."""
    texts = [KERNELS, *(path.read_text() for path in sorted(ROOT.glob("examples/*.mlir")))]
    texts = [re.sub(r"(?m)^\s*//.*", "", text) for text in texts]
    texts += [generic(parse_module(text)) for text in texts[:3]]
    words = sorted({word for text in texts for word in _TOKEN.findall(text)}) + _ODD
    words += [op.name for op in Idx.operations]
    rng = random.Random(seed)
    for _ in range(count):
        text = rng.choice(texts)
        for _ in range(rng.choice([1, 1, 1, 2, 4])):
            token = rng.choice(list(_TOKEN.finditer(text)))
            # A word of the same sort usually parses, and so reaches the verifier.
            alike = [w for w in words if w[0] == token[0][0] or (w + token[0]).isdigit()] or words
            other = rng.choice(["", token[0] * 2, rng.choice(words), *rng.choices(alike, k=6)])
            text = text[: token.start()] + other + text[token.end() :]
        yield text


@pytest.mark.parametrize("count", [400, pytest.param(10_000, marks=pytest.mark.long)])
def test_a_mutant_is_refused_with_a_place_or_else_is_valid(count):
    accepted = 0
    for text in mutants(count, seed=count):
        try:
            module = parse_module(text, "fuzz.mlir")
        except InvalidModuleError as error:
            assert re.match(r"fuzz.mlir:\d+:\d+: error: .+\n.*\n *\^$", str(error)), text
            continue
        module.verify()
        assert_same(module, str(module))
        accepted += 1
    assert count // 20 < accepted < count // 2
