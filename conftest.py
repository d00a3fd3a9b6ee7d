"""What must be set before PyTorch loads, here and in every process that a test starts."""

import gc
import os
from pathlib import Path

gc.set_threshold(100_000)
paths = [os.environ.get("PYTHONPATH"), str(Path(__file__).parent / "tests/support/quick_start")]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
if "PYTEST_XDIST_WORKER" in os.environ:  # the other process has the other core
    os.environ |= {"OMP_NUM_THREADS": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
