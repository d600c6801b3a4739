"""Installs idxc from a wheel and then from a git URL, into a fresh environment, and uses it.

Arguments are further requirements for pip, such as the torch to pin. The wheel holds the working
tree, and the git URL gives what is committed.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]

USE = """
import importlib.metadata, pathlib, subprocess, sys
import numpy as np, torch, idxc

package = pathlib.Path(idxc.__file__).parent
assert package.is_relative_to(sys.prefix), package
missing = [name for name in sys.argv[1:] if not (package / name).exists()]
assert not missing, f"not installed: {missing}"
assert any(file.name == "LICENSE" for file in importlib.metadata.files("idxc"))

def command(*words):
    subprocess.run([pathlib.Path(sys.executable).with_name("idxc"), *words], check=True)

def gcn(x, src, dst, weight):
    return torch.zeros_like(x).index_add(0, dst, x[src] * weight[:, None])

x, weight = torch.randn(9, 64, requires_grad=True), torch.rand(40)
inputs, cotangent = (x, *torch.randint(9, (2, 40)), weight), torch.randn(9, 64)
(wanted,) = torch.autograd.grad(gcn(*inputs), x, cotangent)

command("--version")
for target in ("hip", "triton", "cpu"):
    command("compile", "gcn.mlir", "--grad", "--target", target, "-o", f"for_{target}")
np.savez("in.npz", cotangent0=cotangent, **{f"arg{k}": t.detach() for k, t in enumerate(inputs)})
command("run", "for_cpu", "--inputs", "in.npz", "-o", "out.npz")
torch.testing.assert_close(torch.from_numpy(np.load("out.npz")["grad0"]), wanted)

compiled = torch.compile(gcn, backend="idxc", options={"strict": True, "rest": "eager"})
torch.testing.assert_close(torch.autograd.grad(compiled(*inputs), x, cotangent)[0], wanted)
assert "idxc[draw]" in idxc.explain("gcn.mlir")._repr_html_()  # which is not installed

idxc.scatter.install()
import torch_scatter
summed = torch_scatter.scatter(x[inputs[1]] * weight[:, None], inputs[2], 0, dim_size=9)
torch.testing.assert_close(torch.autograd.grad(summed, x, cotangent)[0], wanted)
"""


def pip(python, *words):
    subprocess.run([python, "-m", "pip", "--quiet", *words], check=True)


def build_wheel(scratch):
    """From a copy, so that nothing left in build/ gets in."""
    source = scratch / "source"
    shutil.copytree(ROOT / "idxc", source / "idxc", ignore=shutil.ignore_patterns("__pycache__"))
    for file in filter(Path.is_file, ROOT.iterdir()):
        shutil.copy(file, source)
    pip(sys.executable, "wheel", "--no-deps", "--wheel-dir", scratch, source)
    return str(next(scratch.glob("idxc-*.whl")))


def check(python, requirement, pins, files, cache):
    print(f"== Installing {requirement}", flush=True)
    pip(python, "install", "--no-compile", *pins, requirement)
    with tempfile.TemporaryDirectory(prefix="idxc-install-") as scratch:
        shutil.copytree(ROOT / "examples", scratch, dirs_exist_ok=True)
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        environment["IDXC_CACHE_DIR"] = cache
        runs = [(".", ["-c", USE, *files]), (".", ["demo.py"]), ("forces", ["check.py"])]
        for folder, words in runs:
            if subprocess.run(
                [python, *words], cwd=Path(scratch, folder), env=environment
            ).returncode:
                sys.exit(f"FAILED with {requirement}")
    pip(python, "uninstall", "--yes", "idxc")


def main():
    listing = ["git", "ls-tree", "-r", "--name-only", "HEAD"]
    files = subprocess.check_output(listing, cwd=ROOT / "idxc", text=True).splitlines()
    with tempfile.TemporaryDirectory(prefix="idxc-wheel-") as scratch:
        python = Path(scratch, "venv", "bin", "python")
        subprocess.run([sys.executable, "-m", "venv", python.parents[1]], check=True)
        # The second install keeps the first's dependencies, and its cache of kernels.
        for requirement in (build_wheel(Path(scratch)), f"git+{ROOT.as_uri()}"):
            check(python, requirement, sys.argv[1:], files, os.path.join(scratch, "cache"))
    print("Both installs work.")


if __name__ == "__main__":
    main()
