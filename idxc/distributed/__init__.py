"""Tables that are sharded by rows over the ranks of `torch.distributed`."""

from idxc.distributed.tables import shard_rows

__all__ = ["shard_rows"]
