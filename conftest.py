"""What must be set before PyTorch loads, here and in every process that a test starts."""

import gc
import os
from pathlib import Path

gc.set_threshold(100_000)
paths = [os.environ.get("PYTHONPATH"), str(Path(__file__).parent / "tests/support/quick_start")]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
