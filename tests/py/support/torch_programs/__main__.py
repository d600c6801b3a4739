"""Runs random torch programs, and prints each one's first difference from eager torch.

export PYTHONPATH=tests/py/support
python -m torch_programs 0:2000         # on every core
python -m torch_programs 17 --shrink    # prints the program, made as small as will still fail
python -m torch_programs edited.py      # a program that was printed
"""

import argparse
import gc
import logging
import multiprocessing
import multiprocessing.connection
import os
import sys
from pathlib import Path

import torch

from torch_programs.compare import find_mismatch
from torch_programs.generate import WAYS, builds_kernels, write_program
from torch_programs.shrink import shrink

# A worker then makes way for a new one, since Dynamo keeps something of every program.
PROGRAMS_PER_WORKER = 250


def parse_arguments():
    parser = argparse.ArgumentParser(
        "torch_programs", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("programs", nargs="+", help="seeds, ranges of seeds and files")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--way", choices=WAYS, help="in place of each seed's own")
    parser.add_argument("--kernels", action="store_true", help="never use the interpreter")
    parser.add_argument("--shrink", action="store_true", help="print each failing program")
    return parser.parse_args()


def expand(word):
    if ":" in word:
        return range(*map(int, word.split(":")))
    return [int(word) if word.isdigit() else Path(word)]


def passes(program, options):
    is_file = isinstance(program, Path)
    source = program.read_text() if is_file else write_program(program, options.way)
    builds = options.kernels or is_file or builds_kernels(program)
    if mismatch := find_mismatch(source, builds):
        print(f"{program}: {mismatch}", flush=True)
        if options.shrink:
            print(shrink(source, builds), flush=True)
    return mismatch is None


def work(programs, options, taken, current, passed):
    torch.set_num_threads(1)
    logging.getLogger("torch._dynamo.variables.tensor").disabled = True  # of each `item()`
    gc.set_threshold(100_000)
    for _ in range(PROGRAMS_PER_WORKER):
        with taken.get_lock():
            current.value, taken.value = taken.value, taken.value + 1
        if current.value >= len(programs):
            return
        is_right = passes(programs[current.value], options)
        with passed.get_lock():
            passed.value += is_right


def main():
    options = parse_arguments()
    programs = [program for word in options.programs for program in expand(word)]
    context = multiprocessing.get_context("fork")
    taken, passed, workers = context.Value("i"), context.Value("i"), {}
    gc.freeze()
    while workers or taken.value < len(programs):
        while len(workers) < min(options.jobs, len(programs) - taken.value):
            current = context.Value("i")
            worker = context.Process(target=work, args=(programs, options, taken, current, passed))
            worker.start()
            workers[worker.sentinel] = worker, current
        for sentinel in multiprocessing.connection.wait([*workers]):
            worker, current = workers.pop(sentinel)
            worker.join()
            if worker.exitcode:
                print(f"{programs[current.value]}: ends with status {worker.exitcode}", flush=True)
    failed, seconds = len(programs) - passed.value, sum(os.times()[:4])
    print(f"{len(programs)} programs, {failed} mismatches, {seconds:.0f} CPU-seconds")
    return failed > 0


if __name__ == "__main__":
    sys.exit(main())
