"""What idxc changes in Dynamo. `table.py` lists every change, with its reason and its probe."""

from idxc.torch_private.dynamo.any_size import CompileApart, is_trying_any_size
from idxc.torch_private.dynamo.autograd_calls import FORMER_FLAG
from idxc.torch_private.dynamo.backends import is_tracing_for_us
from idxc.torch_private.dynamo.frames import is_fragment
from idxc.torch_private.dynamo.guesses import assume, current_guessing, oracles
from idxc.torch_private.dynamo.leftovers import forgetting
from idxc.torch_private.dynamo.restart import WrongGuessError
from idxc.torch_private.dynamo.rows import is_trying_any_rows
from idxc.torch_private.dynamo.script_variables import script_spellings
from idxc.torch_private.dynamo.sparse_variables import sparse_makers, sparse_spellings
from idxc.torch_private.dynamo.table import install
from idxc.torch_private.dynamo.traces import BreakAtMasks, index_watchers, is_trying_masks
from idxc.torch_private.dynamo.variables import CHECKPOINT_ARGUMENTS

__all__ = [
    "CHECKPOINT_ARGUMENTS",
    "FORMER_FLAG",
    "BreakAtMasks",
    "CompileApart",
    "WrongGuessError",
    "assume",
    "current_guessing",
    "forgetting",
    "index_watchers",
    "install",
    "is_fragment",
    "is_tracing_for_us",
    "is_trying_any_rows",
    "is_trying_any_size",
    "is_trying_masks",
    "oracles",
    "script_spellings",
    "sparse_makers",
    "sparse_spellings",
]
