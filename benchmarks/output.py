"""How long a flood of output takes through a real kernel, and in how many messages: python benchmarks/output.py"""

import statistics
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

from support import Kernel

with tempfile.TemporaryDirectory() as folder, Kernel(Path(folder)) as kernel:
    kernel.run("%load_ext nbdist\n%distributed start -n 4")
    for stream in ("stdout", "stderr"):
        seconds, messages = [], []
        for _ in range(5):
            began = time.perf_counter()
            cell = kernel.run(
                f"%%distributed\nimport sys\nfor i in range(200_000): print('line', i, file=sys.{stream})"
            )
            seconds.append(time.perf_counter() - began)
            messages.append(len(cell.messages))
            assert "line 199999" in cell.text
        print(
            f"{stream}: median {statistics.median(seconds):.2f} s, slowest {max(seconds):.2f} s,",
            f"{max(messages)} messages",
        )
