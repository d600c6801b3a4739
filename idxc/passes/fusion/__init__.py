"""The steps of the `fuse` pass, in order: `prepare`, `materialise`, `clusters` and `lowering`."""
