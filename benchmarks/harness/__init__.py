"""What the benchmarks share. They need Linux and the package's `test` extra."""

import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
sys.path.append(str(ROOT / "tests"))
