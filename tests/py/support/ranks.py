"""Runs a script on several gloo processes of this machine."""

import os
import subprocess
import sys


def torchrun(count, *arguments, **environment):
    launch = [f"--nproc-per-node={count}", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    done = subprocess.run(
        [
            sys.executable,
            "-m",
            "torch.distributed.run",
            *launch,
            "--local-addr=127.0.0.1",
            *arguments,
        ],
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", **environment},
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert done.returncode == 0, done.stderr[:6000]
    return done.stdout
