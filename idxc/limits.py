"""How large an input may be. Each limit is far above real use; `docs/limits.md` states them."""

MAX_FILE_BYTES = 64 << 20
MAX_NESTING = 32
MAX_OPS = 100_000
MAX_RANK = 32
MAX_ELEMENTS = 1 << 60  # so that a count of bytes fits in 63 bits
MAX_FACTORS = 64  # names in one term of a size
MAX_MANIFEST_BYTES = 256 << 20
