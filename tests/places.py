"""Where the tests find what lies outside them."""

from pathlib import Path

ROOT = Path(__file__).parents[1]
RECORDINGS = ROOT / "benchmarks/recordings"
SHARED = ROOT.parent / "shared"  # others' data, which is not in the repository: a test that needs it skips without it
