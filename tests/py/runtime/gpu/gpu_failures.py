"""Programs that stop the GPU with a bad index: `python gpu_failures.py PROGRAM TARGET`.

`gpu_device_cases.py` judges each by its output and its exit status.
"""

import atexit
import ctypes
import multiprocessing
import os
import resource
import sys
import threading
import time

import pytest
import stand_in
import torch
from backend_triton import DEVICE
from paths import SAVED

import idxc
from idxc.runtime.gpu import errors

BUSY = 1_000_000_000  # cycles, in which the host makes its call and returns
# A GPU reuses memory in stream order. The stand-in's is the host's, and must outlive the kernels.
KEPT = []


def gather(x, index):
    return x[index] * 2


def scatter(x, index):
    return torch.zeros_like(x).index_add(0, index, x)


def warmed_up(function, target):
    """A call that has run once, and its index."""
    compiled = idxc.compile(function, target=target, atomics=False)
    x, index = torch.randn(7, 4, device=DEVICE), torch.arange(7, device=DEVICE)
    for _ in range(2):
        compiled(x, index)
    return lambda: compiled(x, index), index


def call_badly(call, index):
    KEPT.append((call, index))
    torch.cuda.synchronize()
    index.data[3:4].fill_(41)
    torch.cuda._sleep(BUSY)
    return call()


def assert_unreadable(result):
    for read in (result.cpu, result[0, 0].item, torch.cuda.synchronize):
        with pytest.raises(RuntimeError):
            read()


def reads(target):
    assert_unreadable(call_badly(*warmed_up(gather, target)))


def reads_after_a_plan(target):
    assert_unreadable(call_badly(*warmed_up(scatter, target)))


def reads_from_a_stored_folder(target):
    gcn = idxc.load(SAVED / "folders" / f"2-{target}").gcn
    x, weight = torch.randn(7, 64, device=DEVICE), torch.rand(7, device=DEVICE)
    src, dst = torch.arange(7, device=DEVICE), torch.arange(7, device=DEVICE)
    for _ in range(2):
        gcn(x, src, dst, weight)
    assert_unreadable(call_badly(lambda: gcn(x, src, dst, weight), src))


def replays(target):
    call, index = warmed_up(gather, target)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = call()
    with pytest.raises(RuntimeError):
        for step in range(4):
            index[3:4].fill_(41 if step == 1 else 0)
            graph.replay()
            result.cpu()
    assert step == 1
    time.sleep(1)
    print("finished", flush=True)
    os._exit(1)  # so the message cannot have come from an exit handler


def never_reads(target):
    atexit.register(print, "finished")  # buffered, and later than idxc's own handler
    call_badly(*warmed_up(gather, target))
    sys.exit(0)


def never_reads_in_a_forked_worker(target):
    def work():
        start()
        call_badly(*warmed_up(gather, target))
        print("finished")

    worker = multiprocessing.get_context("fork").Process(target=work)
    worker.start()
    worker.join()
    sys.exit(worker.exitcode)


def handles_it(target):
    call, index = warmed_up(gather, target)
    call_badly(call, index)
    for again in (idxc.synchronize, idxc.synchronize, call):
        with pytest.raises(idxc.IndexRangeError, match="index 41 is out of range"):
            again()


def is_aborted_by_rocm(target):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    stand_in.machine().driver.aborts = True
    reads(target)


def is_stuck(target):
    """As behind a collective whose peer has died. Any handler of the driver's would wait too."""
    errors._EXIT_SECONDS = 0.3
    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc["pause"], None, None)
    call, _ = warmed_up(gather, target)
    torch.cuda._sleep(BUSY)
    stand_in.machine().driver.submit(threading.Event().wait)
    KEPT.append(call())
    atexit.register(print, "finished")
    sys.exit(3)


def start():
    if stand_in.ARCHITECTURE:
        stand_in.machine()


if __name__ == "__main__":
    program, target = sys.argv[1:]
    if "forked" not in program:
        start()
    globals()[program](target)
    print("finished")
