"""Runs the script that is its argument, and fails unless that launched idxc's kernels."""

import runpy
import sys
from unittest.mock import patch

from idxc.frontend.partition import regions
from idxc.runtime.cpu import driver

with patch.object(driver, "thread_count", wraps=driver.thread_count) as launches:
    runpy.run_path(sys.argv[1], run_name="__main__")
assert regions._remembered and launches.call_count > 20
