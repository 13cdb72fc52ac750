"""Each notebook's time and peak memory on one CPU, as on Binder. Run it with that environment's Python."""

import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

NOTEBOOKS = Path(__file__).parent.parent / "notebooks"


def memory(runner):
    total = 0
    for process in (runner, *runner.children(recursive=True)):
        with suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total


if __name__ == "__main__":
    print("| Notebook | Time | Peak memory |\n| --- | --- | --- |")
    one_cpu = ["taskset", "--cpu-list", str(min(os.sched_getaffinity(0)))]
    for notebook in sorted(set(NOTEBOOKS.glob("*.ipynb")) - {NOTEBOOKS / "finetune.ipynb"}):
        began, peak = time.monotonic(), 0
        command = [*one_cpu, sys.executable, NOTEBOOKS / "run.py", notebook]
        runner = psutil.Popen(command, stdout=subprocess.DEVNULL)
        while runner.poll() is None:
            peak = max(peak, memory(runner))
            time.sleep(0.2)
        assert runner.returncode == 0, notebook
        print(f"| {notebook.stem} | {time.monotonic() - began:.0f} s | {peak / 1e9:.2f} GB |", flush=True)
