"""Where the tests find the repository's other files."""

from pathlib import Path

ROOT = Path(__file__).parents[3]
EXAMPLES = ROOT / "examples"
SAVED = ROOT / "tests/saved"
