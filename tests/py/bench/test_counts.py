"""What whole training steps would do on a GPU. A change that makes one do more fails here.

After a change that lowers a count, or raises one on purpose, write the table again:

    python -m idxc.bench.counts gcn gat pyg_schnet_forces dlrm_sparse \\
        --contenders idxc,idxc-sorted --json tests/py/bench/counts.json
"""

import json
import subprocess
import sys
from pathlib import Path

import pytest

PINNED = json.loads(Path(__file__).with_name("counts.json").read_text())


def counts_of(tmp_path, models, contenders):
    """In a process of its own, since counting replaces parts of Inductor and of idxc."""
    path = tmp_path / "counts.json"
    command = [sys.executable, "-m", "idxc.bench.counts", *models, "--json", path]
    done = subprocess.run([*command, "--contenders", contenders], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(path.read_text())


@pytest.mark.ci
def test_no_step_does_more_than_it_did(tmp_path):
    found = counts_of(tmp_path, PINNED, "idxc,idxc-sorted")
    changes = [
        f"{model} by {who}: {count} is {found[model][who][count]}, and was {pinned}"
        for model, contenders in PINNED.items()
        for who, counts in contenders.items()
        for count, pinned in counts.items()
        # Far fewer would leave room for a regression, or would mean that something is not counted.
        if not pinned // 2 <= found[model][who][count] <= pinned
    ]
    assert not changes, "\n".join([*changes, __doc__])


@pytest.mark.ci
def test_the_peers_of_a_gcn(tmp_path):
    found = counts_of(tmp_path, ["gcn"], "eager,inductor")["gcn"]
    eager, inductor = found["eager"], found["inductor"]
    # Two layers forward, their weights' gradients, and the gradient between them.
    assert eager["flops"] == inductor["flops"] == 5 * 2 * 19_717 * 64 * 64
    # Each layer drops its graph's loops with a mask.
    assert eager["waits"] == inductor["waits"] == 2
    # In each layer and direction eager writes, and reads back, two edges x features tensors.
    messages = 4 * 64 * 88_648
    assert eager["bytes"] > 16 * messages > inductor["bytes"] > 4 * 19_717 * 64
    assert eager["launches"] > inductor["launches"] > 5
    assert inductor["far_bytes"] > inductor["bytes"] + 4 * messages
