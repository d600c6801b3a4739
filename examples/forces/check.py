"""Builds forces.c in the current folder, and compares what it prints with torch in float64.

Arguments go to `cc`.
"""

import subprocess
import sys
from pathlib import Path

import torch
from schnet import make, molecules

HERE = Path(__file__).resolve().parent


def run(*words):
    return subprocess.run(words, check=True, stdout=subprocess.PIPE, text=True).stdout


run(sys.executable, "-m", "idxc", "import", f"{HERE}/schnet.py:make", "-o", "schnet.mlir")
run(sys.executable, "-m", "idxc", "compile", "schnet.mlir", "--library", "-o", "lib")
linking = "-Ilib", "-Llib", "-lschnet", "-lm", "-pthread", "-Wl,-rpath,lib"
run("cc", HERE / "forces.c", *sys.argv[1:], *linking, "-o", "forces")
model = make()[0].double()
for count in (1, 3, 40):
    printed = [line.split()[1:] for line in run("./forces", str(count), "2").splitlines()]
    found = torch.tensor([float(word) for line in printed for word in line], dtype=torch.float64)
    exact = model(*(t.double() if t.is_floating_point() else t for t in molecules(count)))
    for name, ours, wanted in zip(
        ("energy", "force"), found.tensor_split([count]), exact, strict=True
    ):
        error = ((ours - wanted.flatten()).abs().max() / wanted.abs().max()).item()
        print(f"{count} molecules: relative error of the {name} {error:.1e}")
        if not error < 2e-5:
            sys.exit(f"the {name} is wrong")
