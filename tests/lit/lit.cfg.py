"""lit finds `idxc` and `filecheck` beside the Python that runs it."""

import os
import sys

import lit.formats

config = globals()["config"]
config.name = "idxc"
config.test_format = lit.formats.ShTest()
config.suffixes = [".mlir"]
config.test_source_root = os.path.dirname(__file__)
config.environment["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
config.environment["PYTHONPATH"] = os.path.join(config.test_source_root, "../..")
config.substitutions.append(("%examples", os.path.join(config.test_source_root, "../../examples")))
