"""Sharded tables train as one process does on the joined batches."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from paths import ROOT
from ranks import torchrun

import idxc


@pytest.mark.ci
def test_two_ranks_train_and_save_and_three_load_and_go_on(tmp_path):
    worker = Path(__file__).with_name("shard_worker.py")
    torchrun(2, worker, tmp_path, "save")
    torchrun(3, worker, tmp_path, "load")


@pytest.mark.ci
def test_tables_share_their_exchanges_and_ranks_stay_in_step():
    torchrun(2, Path(__file__).with_name("sharing_worker.py"))


@pytest.mark.ci
def test_the_example_learns_alone_and_on_two_ranks():
    script = [ROOT / "examples/word_vectors.py", "--steps=150"]
    alone = subprocess.run([sys.executable, *script], capture_output=True, text=True, check=True)
    losses = [re.findall(r"loss (\S+)", text) for text in (alone.stdout, torchrun(2, *script))]
    found, sharded = (torch.tensor(list(map(float, each))) for each in losses)
    assert found[-1] < 0.7 * found[0]
    torch.testing.assert_close(sharded, found, atol=0.01, rtol=0)


def test_what_cannot_be_sharded_is_named():
    with pytest.raises(ValueError, match="not a Linear"):
        idxc.distributed.shard_rows(torch.nn.Linear(2, 2), None)
    with pytest.raises(ValueError, match="device_mesh of one dimension"):
        idxc.distributed.shard_rows(torch.nn.Embedding(2, 2), None)
