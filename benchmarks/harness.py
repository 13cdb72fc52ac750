"""A real kernel, timed from outside as a front end would see it."""

import sys
import tempfile
import time
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from support import Kernel, until

MIB = 1 << 20


def threads(pid):
    """Each thread's id, name and seconds of CPU, exactly: psutil counts in ticks of 10 ms."""
    for thread in Path(f"/proc/{pid}/task").iterdir():
        nanoseconds = int((thread / "schedstat").read_text().split()[0])
        yield int(thread.name), (thread / "comm").read_text().strip(), nanoseconds / 1e9


class Bench(Kernel):
    def wait(self, condition):
        """A cell that hangs keeps painting its view, so the kernel's silence is no sign."""
        deadline = time.monotonic() + 300

        def over():
            assert time.monotonic() < deadline, "a cell took more than 5 minutes"
            return condition()

        super().wait(over)

    def seconds(self, source, fails=False):
        began = time.perf_counter()
        (self.fail if fails else self.run)(source)
        self.cells.clear()
        return time.perf_counter() - began

    def family(self):
        """The kernel and all that it started, even what has left it since."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                found += [process] * (process.environ().get("TMPDIR") == str(self.temp))
        own = psutil.Process(self.manager.provisioner.pid)
        return list({own, *own.children(recursive=True), *found})

    def memory(self):
        """PSS in MiB, which counts a shared page once."""
        return sum(process.memory_full_info().pss for process in self.family()) / MIB

    def cpu(self):
        return sum(sum(process.cpu_times()[:2]) for process in self.family())

    def cpu_by_thread(self):
        """Seconds for each thread's name."""
        seconds = Counter()
        for _, name, spent in (one for process in self.family() for one in threads(process.pid)):
            seconds[name] += spent
        return seconds

    def settle(self, seconds=0.5):
        """Wait until next to nothing runs."""

        def quiet():
            before = self.cpu()
            time.sleep(seconds)
            return self.cpu() - before < 0.2 * seconds

        until(quiet, 120)


@contextmanager
def kernel():
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        bench = Bench(Path(folder))
        try:
            yield bench
        finally:
            family = bench.family()
            bench.__exit__()
            for process in psutil.wait_procs(family, 1)[1]:
                with suppress(psutil.Error):
                    process.kill()
