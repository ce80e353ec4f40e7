"""Envs that make their workers fail. No torch here, so that workers start quickly."""

import os
import signal
import time
from pathlib import Path

from tests.toy_envs import Walk


class Fragile(Walk):
    """Meets each file `<folder>/*.<fault>` once, in the third step after it appears."""

    def __init__(self, folder):
        super().__init__()
        self.folder, self.steps_seen = Path(folder), 0

    def pid(self):
        return os.getpid()

    def step(self, action):
        files = [file for fault in ("exit", "sleep") for file in self.folder.glob(f"*.{fault}")]
        self.steps_seen = self.steps_seen + 1 if files else 0
        if self.steps_seen >= 3:
            self.meet(files[0])
        return super().step(action)

    def meet(self, file):
        try:
            file.unlink()
        except FileNotFoundError:
            return  # another worker was first
        if file.suffix == ".exit":
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(3600)
