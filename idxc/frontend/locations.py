"""Which line of source an op is blamed on, and what the user calls an input."""

from __future__ import annotations

import re
import sys
import sysconfig
import traceback
from collections.abc import Sequence
from functools import cache
from inspect import ismethod
from pathlib import Path
from typing import Any

import torch
from torch.fx import Node

_FRAME = re.compile(r'File "([^"]+)", line (\d+)')
_FRAMEWORK = (
    f"{Path(torch.__file__).parent}/",
    f"{Path(__file__).parent.parent}/",
    "<frozen",
    "<eval_with_key",
    "<idxc",
)


# What Dynamo, or the recorder, adds to the name of a variable or a parameter.
_NOISE = re.compile(r"^([lg]_|\d+_)(kwargs_|function_)?|^kwargs_|(modules|parameters|buffers)_|_+$")


def user_name(path: str, function: Any = None) -> str:
    """`path` is such as `l_x_` or `args[0]`, which counts the parameters of `function`."""
    name = _NOISE.sub("", re.sub(r"\W+", "_", path, flags=re.ASCII))
    code = getattr(called := getattr(function, "forward", function), "__code__", None)
    if code and (found := re.fullmatch(r"args_(\d+)(.*)", name)):
        position = int(found[1]) + ismethod(called)
        return code.co_varnames[position] + found[2] if position < code.co_argcount else name
    return name


def _is_installed(name: str) -> bool:
    return "-packages/" in name or name.startswith(sysconfig.get_path("purelib"))


@cache
def _is_generated(name: str) -> bool:
    """A library may write code to a temporary file that is named after it, and at random."""
    package, *rest = Path(name).name.split(".")
    return len(rest) > 1 and _is_installed(getattr(sys.modules.get(package), "__file__", "") or "")


def is_framework_file(name: str) -> bool:
    """Whether it is torch's or idxc's."""
    return name.startswith(_FRAMEWORK[:2])


@cache
def is_user_file(name: str) -> bool:
    is_known = name.startswith((*_FRAMEWORK, sysconfig.get_path("stdlib")))
    return not (is_known or _is_installed(name) or _is_generated(name))


def blamed(frames: Sequence[tuple[str, int]]) -> tuple[str, int] | None:
    """Of files and lines, outermost first: the innermost of the user's, or else of a library's."""
    own = [frame for frame in frames if is_user_file(frame[0])]
    others = [f for f in frames if "-packages/" in f[0] and not f[0].startswith(_FRAMEWORK)]
    return (own or others)[-1] if own or others else None


def spell(frames: Sequence[tuple[str, int]]) -> str:
    frame = blamed(frames)
    return f"{Path(frame[0]).name}:{frame[1]}" if frame else ""


def source_frame(node: Node) -> tuple[str, int] | None:
    """The file's name and the line, unless the graph does not say."""
    found = _FRAME.findall(node.meta.get("stack_trace") or "")
    frame = blamed([(file, int(line)) for file, line in found])
    return frame and (Path(frame[0]).name, frame[1])


def source_line(node: Node) -> str:
    """Such as "model.py:12", or nothing."""
    frame = source_frame(node)
    return f"{frame[0]}:{frame[1]}" if frame else ""


def at_line(frames: Sequence[tuple[str, int]]) -> str:
    line = spell(frames)
    return line and f" at {line}"


def frames_of(error: BaseException) -> list[tuple[str, int]]:
    return [(f.f_code.co_filename, line) for f, line in traceback.walk_tb(error.__traceback__)]
