"""Run one function of the benchmarks in this process. `processes.py` has the other end.

Orders come on stdin and answers go to stdout, as lines of JSON.
"""

import json
import math
import os
import re
import sys
import time
from collections import deque
from contextlib import suppress
from pathlib import Path
from pkgutil import resolve_name
from statistics import fmean


def peak_mb():
    """This process's own peak memory, whereas `getrusage` starts from its parent's."""
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


class Stop(BaseException):
    pass


class Turns:
    """Times a workload's iterations, and holds it still between its turns.

    A turn lasts for the order's `seconds` and `ticks`, or until the last `episodes` episodes have
    a mean return of `target`.
    """

    def __init__(self, library, answer):
        self.library, self.answer, self.cores = library, answer, sorted(os.sched_getaffinity(0))
        self.begin(0)

    def begin(self, steps):
        if not (line := sys.stdin.readline()):
            raise Stop
        self.order = json.loads(line)
        self.use_threads(self.order["threads"])
        self.returns = deque(maxlen=self.order["episodes"])
        self.ticks, self.first_step, self.start = 0, steps, time.perf_counter()

    def use_threads(self, n):
        if self.library == "sbx":  # XLA's pool cannot be resized, so confine it
            for thread in os.listdir("/proc/self/task"):
                with suppress(ProcessLookupError):
                    os.sched_setaffinity(int(thread), self.cores[:n])
        elif self.library != "rlkit":  # whose learner always has one
            import torch

            torch.set_num_threads(n)

    def tick(self, steps, returns=(), untimed=0.0):
        """`untimed` seconds since the last tick were not part of the workload."""
        if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
            torch.cuda.synchronize()
        self.ticks, self.start = self.ticks + 1, self.start + untimed
        seconds, order = time.perf_counter() - self.start, self.order
        self.returns.extend(returns)
        score = fmean(self.returns) if 0 < len(self.returns) == order["episodes"] else math.nan
        if score >= order["target"] or (
            seconds >= order["seconds"] and self.ticks >= order["ticks"]
        ):
            speed = {"steps": steps, "rate": (steps - self.first_step) / seconds, "score": score}
            self.answer(speed | {"clock": (self.start, self.start + seconds), "peak_mb": peak_mb()})
            self.begin(steps)


def main(function, library, checkout, arguments):
    """Without a library, the function is no workload, and the one answer is its result."""
    if checkout:
        sys.path.insert(0, checkout)
    with open(os.dup(1), "w") as answers, suppress(Stop):
        os.dup2(2, 1)  # whatever a library prints must not pass for an answer

        def answer(value):
            print(json.dumps(value), file=answers, flush=True)

        function = resolve_name(f"benchmarks.{function}")
        if library:
            function(Turns(library, answer).tick, **arguments)
        else:
            answer(function(**arguments))


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
