"""Processes that take turns, so that a machine whose speed drifts treats them alike. Linux only."""

import json
import math
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median, quantiles

from benchmarks.tables import ROOT


def cores():
    return sorted(os.sched_getaffinity(0))


@dataclass
class Process:
    """A function such as "workloads.core:rlkit", which `with` starts in a process of its own.

    The function is a workload if it has a `library`. `on` lists the cores that it may use, and
    `checkout` is another rlkit to import.
    """

    function: str
    arguments: dict
    library: str | None = None
    on: list[int] | None = None
    python: str = sys.executable
    checkout: str | None = None
    rates: list[float] = field(default_factory=list)  # env steps a second, in each round

    def __enter__(self):
        self._running = self._run()
        return self._running.__enter__()

    def __exit__(self, *error):
        return self._running.__exit__(*error)

    @contextmanager
    def _run(self):
        job = json.dumps([self.function, self.library, self.checkout, self.arguments])
        pinning = ["taskset", "-c", ",".join(map(str, self.on))] if self.on else []
        command = [*pinning, self.python, "-m", "benchmarks.workloads.serve", job]
        # These two would keep OpenBLAS from choosing the kernels that are best for the CPU.
        unset = "OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"
        variables = {k: v for k, v in os.environ.items() if k not in unset}
        paths = os.pathsep.join(filter(None, [str(ROOT), variables.get("PYTHONPATH")]))
        options = {"env": variables | {"PYTHONPATH": paths}, "text": True}
        options |= {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.launched = time.perf_counter()
        with tempfile.TemporaryDirectory() as folder:
            self._log = Path(folder, "log")
            with (
                open(self._log, "w") as log,
                subprocess.Popen(command, cwd=folder, stderr=log, **options) as self._child,
            ):
                yield self
            for line in self._log.read_text().splitlines():
                if "not traced" in line or "not replayed" in line:
                    print(f"{self.arguments}: {line}", file=sys.stderr)

    def order(self, seconds=0, ticks=1, threads=1, episodes=0, target=math.inf):
        """Begin a turn, as `serve.Turns` describes."""
        order = {"seconds": seconds, "ticks": ticks, "threads": threads}
        order |= {"episodes": episodes, "target": target}
        print(json.dumps(order), file=self._child.stdin, flush=True)

    def answer(self):
        if not (line := self._child.stdout.readline()):
            self._child.wait()
            sys.exit(f"{self.function} {self.arguments} failed:\n{self._log.read_text()[-3000:]}")
        return json.loads(line)

    def turn(self, *arguments, **options):
        self.order(*arguments, **options)
        return self.answer()

    def warm_up(self, seconds, ticks=1, threads=1):
        """Note the seconds from the launch to the first iteration's end, and the peak memory."""
        self.turn(threads=threads)
        self.first_iteration = time.perf_counter() - self.launched
        self.peak_mb = self.turn(seconds, ticks)["peak_mb"]


def apart(function, on=None, **arguments):
    """The function's result, from a process whose peak memory is its own."""
    with Process(function, arguments, on=on) as process:
        return process.answer()


def take_turns(processes, rounds, seconds, ticks=1):
    """Warm each process up, and then fill its `rates`."""
    with ExitStack() as stack:
        for process in processes:
            stack.enter_context(process).warm_up(seconds, ticks)
        for _ in range(rounds):
            for process in processes:
                process.rates.append(process.turn(seconds, ticks)["rate"])
    return processes


def speed(rates):
    return f"{median(rates):,.0f}"


def ratio(rates, others):
    """The median of the rounds' ratios, with their quartiles if there are three or more."""
    ratios = [rate / other for rate, other in zip(rates, others, strict=True)]
    if len(ratios) < 3:
        return f"{median(ratios):.2f}"
    low, middle, high = quantiles(ratios)
    return f"{middle:.2f} ({low:.2f}-{high:.2f})"


def compared(workload, ours, name, theirs):
    """The row of a table that puts two processes side by side."""
    row = {"workload": workload, "steps/s": speed(ours.rates)}
    row |= {"beside": f"{name}: {speed(theirs.rates)}", "ratio": ratio(ours.rates, theirs.rates)}
    return row | {"MB": f"{ours.peak_mb:.0f}, {theirs.peak_mb:.0f}"}
