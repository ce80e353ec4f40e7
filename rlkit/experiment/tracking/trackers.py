"""What W&B and MLflow are told. Each opens the tracked run, and knows how many rows that has."""

import json
import math
import os
import re
import shutil
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, Protocol

from rlkit.checks import import_extra
from rlkit.run.nested import Settings, leaves

_PROJECT = "rlkit"  # unless the library's own settings name one
_STEPS = "TotalEnvSteps"


class Identity(NamedTuple):
    id: str
    name: str
    group: str | None


class Row(NamedTuple):
    number: int
    cells: dict[str, int | float | str]  # without those that are nan
    video: Path | None

    def value(self, name: str, default: float) -> float:
        """The column's cell, if that is a finite number."""
        cell = self.cells.get(name, "")
        return default if isinstance(cell, str) or not math.isfinite(cell) else cell


class Tracker(Protocol):
    place: str  # where the user finds the run
    n_rows: int  # those that it had when it was opened

    def send_rows(self, rows: list[Row]) -> None: ...

    def finish(self, status: str, files: list[Path]) -> None: ...


class WandB:
    """W&B's own step is the row's number, and its charts are drawn over the env steps.

    Offline, each attempt writes a folder for `wandb sync`, and `state` counts their rows.
    """

    def __init__(
        self, identity: Identity, variant: Settings, folder: Path, state: Settings
    ) -> None:
        self._wandb = wandb = import_extra("wandb")
        self._state = state
        wandb.teardown()  # of an earlier try
        defaults = wandb.setup().settings
        root = Path(os.environ.get("WANDB_DIR") or folder)
        for earlier in root.glob(f"wandb/offline-run-*-{identity.id}*"):
            # One that was not closed may have lost its end, so its rows are written again.
            if earlier.name == state.get("open_folder"):
                shutil.rmtree(earlier)
        self._run = wandb.init(
            id=identity.id,
            name=defaults.run_name or identity.name,
            group=identity.group,
            project=defaults.project or _PROJECT,
            dir=root,
            resume="allow",
            # These would describe the uploader, and not the run.
            settings=wandb.Settings(
                console="off", save_code=False, x_disable_meta=True, x_disable_stats=True
            ),
        )
        self._run.config.update(variant, allow_val_change=True)
        self._has_axis = False
        own_folder = Path(self._run.dir).parent
        state["open_folder"] = own_folder.name
        self.place = f"in {own_folder}" if self._run.offline else f"at {self._run.url}"
        self.n_rows = state.get("closed_rows", 0) if self._run.offline else self._run.step

    def send_rows(self, rows: list[Row]) -> None:
        for row in rows:
            if _STEPS in row.cells and not self._has_axis:
                self._run.define_metric("*", step_metric=_STEPS)
                self._has_axis = True
            video = row.video and self._wandb.Video(str(row.video), format=row.video.suffix[1:])
            media = {"video": video} if video else {}
            self._run.log(media | row.cells, step=row.number, commit=True)

    def finish(self, status: str, files: list[Path]) -> None:
        for file in files:
            copy = shutil.copy(file, self._run.dir)  # a link would follow a later resume
            self._run.save(copy, base_path=self._run.dir, glob=False)
        self._run.finish(exit_code=int(status in ("failed", "interrupted")))
        self._wandb.teardown()
        self._state.update(open_folder=None, closed_rows=self._state.get("rows", 0))


class MLflow:
    """The run is found by a tag, and another tag counts its rows."""

    def __init__(
        self, identity: Identity, variant: Settings, folder: Path, state: Settings
    ) -> None:
        self._entities = import_extra("mlflow.entities")
        self._client = client = import_extra("mlflow").MlflowClient()
        if not (experiment := os.environ.get("MLFLOW_EXPERIMENT_ID")):
            name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or _PROJECT
            known = client.get_experiment_by_name(name)
            experiment = known.experiment_id if known else client.create_experiment(name)
        tags = {"rlkit.id": identity.id} | ({"group": identity.group} if identity.group else {})
        found = client.search_runs([experiment], f"tags.`rlkit.id` = '{identity.id}'")
        run = found[0] if found else client.create_run(experiment, None, tags, identity.name)
        self._id, self._start = run.info.run_id, run.info.start_time
        client.update_run(self._id, "RUNNING")
        params, changed = [], []
        for keys, value in leaves(variant):
            key, text = _key(".".join(keys)), value if isinstance(value, str) else json.dumps(value)
            if key not in run.data.params:
                params.append(self._entities.Param(key, text[:6000]))
            elif run.data.params[key] != text[:6000] or f"now.{key}" in run.data.tags:
                changed.append(self._entities.RunTag(f"now.{key}", text[:6000]))  # params are fixed
        client.log_batch(self._id, params=params, tags=changed, synchronous=True)
        self.place = f"{self._id} at {client.tracking_uri}"
        self.n_rows = int(run.data.tags.get("rlkit.rows", 0))

    def send_rows(self, rows: list[Row]) -> None:
        metrics = []
        for row in rows:
            step = int(row.value(_STEPS, row.value("Iteration", row.number)))
            # MLflow ignores what it has already, so a row has the same timestamp in every try.
            timestamp = self._start + int(1000 * abs(row.value("Time", 0))) + row.number
            metrics += [
                self._entities.Metric(_key(name), float(cell), timestamp, step)
                for name, cell in row.cells.items()
                if not isinstance(cell, str)
            ]
            if row.video:
                self._client.log_artifact(self._id, str(row.video), "videos")
        self._client.log_batch(self._id, metrics, synchronous=True)
        self._client.set_tag(self._id, "rlkit.rows", rows[-1].number + 1, synchronous=True)

    def finish(self, status: str, files: list[Path]) -> None:
        for file in files:
            self._client.log_artifact(self._id, str(file))
        endings = {"failed": "FAILED", "interrupted": "KILLED"}
        self._client.set_terminated(self._id, endings.get(status, "FINISHED"))


def _key(name: str) -> str:
    """A name that MLflow takes. One that had to change ends in a checksum, to stay apart."""
    parts = (re.sub(r"[^\w. -]|^\.|[. ]$", "_", part) or "_" for part in name.split("/"))
    key = "/".join(parts)
    if key == name and len(key) <= 240:
        return key
    return f"{key[:235]}-{zlib.crc32(name.encode(errors='replace')) % 16**4:04x}"


TRACKERS: dict[str, Callable[[Identity, Settings, Path, Settings], Tracker]] = {
    "wandb": WandB,
    "mlflow": MLflow,
}
