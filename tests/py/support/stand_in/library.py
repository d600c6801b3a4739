"""A shared library, under a driver's name, whose every function calls a method in Python."""

import ctypes
import os
import subprocess
import traceback
from contextlib import suppress
from importlib.util import find_spec
from inspect import signature
from pathlib import Path

from idxc.runtime.cache import cached_file

# No function takes more arguments, and reading some that were not passed is harmless.
_ARGUMENTS = [f"a{n}" for n in range(11)]
_CALLBACK = ctypes.CFUNCTYPE(ctypes.c_long, ctypes.c_char_p, ctypes.POINTER(ctypes.c_uint64))


class Refused(Exception):
    def __init__(self, status, reason):
        super().__init__(reason)
        self.status = status


def build_c(source, *flags):
    def build(destination):
        command = ["cc", "-shared", "-fPIC", "-w", *flags, "-xc", "-", "-o", destination]
        subprocess.run(command, input=source, text=True, check=True)

    return cached_file([source, *flags], ".so", build)


def triton_headers(vendor):
    return str(Path(find_spec("triton").origin).parent / "backends" / vendor / "include")


def export(driver, prefix, file_name):
    """Loads the library, and returns it with its path.

    A parameter annotated `int` has 32 bits. A method returns nothing, or raises `Refused`.
    """
    names = [name for name in dir(driver) if name.startswith(prefix) and name[len(prefix)] < "a"]
    parameters = ", ".join(f"long {argument}" for argument in _ARGUMENTS)
    source = "long (*callback)(const char*, long*);\n" + "".join(
        f'long {name}({parameters}) {{ return callback("{name}", '
        f"(long[]){{{', '.join(_ARGUMENTS)}}}); }}\n"
        for name in names
    )
    built = build_c(source, f"-Wl,-soname,{file_name}")
    path = built.parents[1] / f"stand-in-{built.stem}" / file_name
    path.parent.mkdir(exist_ok=True)
    with suppress(FileExistsError):
        path.symlink_to(built)

    def dispatch(name, words):
        method = getattr(driver, name.decode())
        kinds = [parameter.annotation for parameter in signature(method).parameters.values()]
        try:
            given = (words[n] & 0xFFFFFFFF if k is int else words[n] for n, k in enumerate(kinds))
            return method(*given) or 0
        except Refused as refusal:
            driver.refusals.append(f"{name.decode()}: {refusal}")
            return refusal.status
        except BaseException:  # ctypes would print it, and report success
            traceback.print_exc()
            os._exit(70)

    library = ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
    library.dispatch = _CALLBACK(dispatch)
    ctypes.c_void_p.in_dll(library, "callback").value = ctypes.cast(
        library.dispatch, ctypes.c_void_p
    ).value
    return library, path
