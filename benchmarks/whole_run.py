"""Run a `fededauth` command, and report its time and the peak memory of all its processes.

python benchmarks/whole_run.py demo --out runs/timed-demo
"""

import subprocess
import sys
import time
from contextlib import suppress

import psutil


def memory_of(root: psutil.Process) -> tuple[int, int]:
    """Summed RSS counts a shared library once in every process, and PSS once in all."""
    resident = proportional = 0
    with suppress(psutil.Error):
        for process in (root, *root.children(recursive=True)):
            memory = process.memory_full_info()
            resident, proportional = resident + memory.rss, proportional + memory.pss
    return resident, proportional


def main() -> None:
    started, samples = time.monotonic(), [(0, 0)]
    process = subprocess.Popen([sys.executable, "-m", "fededauth", *sys.argv[1:]])
    root = psutil.Process(process.pid)
    while process.poll() is None:
        samples.append(memory_of(root))
        with suppress(subprocess.TimeoutExpired):
            process.wait(3)
    resident, proportional = (max(column) / 1e9 for column in zip(*samples, strict=True))
    seconds = time.monotonic() - started
    print(f"{seconds:.0f} s; peak memory {proportional:.2f} GB PSS, {resident:.2f} GB summed RSS")
    sys.exit(process.returncode)


if __name__ == "__main__":
    main()
