"""Trackers: MLflow's own server on loopback, and W&B offline."""

import json
import os
import shutil
import signal
import socket
import struct
import subprocess
import sys
import urllib.request
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

import rlkit
from rlkit import load_policy, logger
from rlkit.cli.main import main
from tests.experiment.quick import QUICK, quick
from tests.helpers import table, wait_for

NO_REPORTS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    "DO_NOT_TRACK": "true",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_MODE": "offline",
    "NO_PROXY": "127.0.0.1",
}


def address(bound):
    return f"http://127.0.0.1:{bound.getsockname()[1]}"


@pytest.fixture(autouse=True)
def nowhere(monkeypatch, tmp_path):
    """Both trackers are at a port of ours that refuses connections, until it is made to listen."""
    for name in [name for name in os.environ if name.startswith(("WANDB", "MLFLOW"))]:
        monkeypatch.delenv(name)
    monkeypatch.setattr("rlkit.experiment.tracking.process.SECONDS_TO_FINISH", 200)
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        places = dict.fromkeys(["MLFLOW_TRACKING_URI", "WANDB_BASE_URL"], address(bound))
        places |= {f"WANDB_{name}_DIR": str(tmp_path) for name in ("CONFIG", "CACHE", "DATA")}
        for name, value in (NO_REPORTS | places).items():
            monkeypatch.setenv(name, value)
        yield bound


class Server:
    def __init__(self, url):
        self.url = url

    def get(self, path, body=None):
        data, headers = body and json.dumps(body).encode(), {"Content-Type": "application/json"}
        request = urllib.request.Request(f"{self.url}/{path}", data, headers)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
            return reply.read()

    def ask(self, path, body=None):
        return json.loads(self.get(f"api/2.0/mlflow/{path}", body))

    def is_up(self):
        with suppress(OSError):
            return self.get("health")

    def runs(self, name):
        """The runs of this name, oldest first, each with its tags and params as dicts."""
        search = {"experiment_ids": ["1"], "filter": f"run_name = '{name}'"}
        runs = self.ask("runs/search", search).get("runs", [])[::-1]
        return [
            run["info"]
            | {part: {x["key"]: x["value"] for x in run["data"][part]} for part in run["data"]}
            for run in runs
        ]

    def history(self, run, key):
        path = f"metrics/get-history?run_id={run['run_id']}&metric_key={key}&max_results=1000"
        return sorted((point["step"], point["value"]) for point in self.ask(path)["metrics"])

    def file(self, run, name):
        return self.get(f"get-artifact?run_id={run['run_id']}&path={name}")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """The app that `mlflow server` starts. That command would import MLflow once more."""
    folder = tmp_path_factory.mktemp("mlflow")
    settings = {
        "_MLFLOW_SERVER_FILE_STORE": f"sqlite:///{folder}/runs.db",
        "_MLFLOW_SERVER_ARTIFACT_ROOT": "mlflow-artifacts:/",
        "_MLFLOW_SERVER_ARTIFACT_DESTINATION": str(folder / "files"),
        "_MLFLOW_SERVER_SERVE_ARTIFACTS": "true",
    }
    with socket.create_server(("127.0.0.1", 0)) as bound:
        app = ["-m", "uvicorn", "mlflow.server.fastapi_app:app", "--fd", str(bound.fileno())]
        options = {"env": os.environ | NO_REPORTS | settings, "pass_fds": [bound.fileno()]}
        process = subprocess.Popen([sys.executable, *app], cwd=folder, **options)
        running = Server(address(bound))
    try:
        wait_for(running.is_up)
        yield running
    finally:
        process.kill()
        process.wait()


def rows_in(run_dir):
    return [json.loads(line) for line in Path(run_dir, "rows.jsonl").read_text().splitlines()]


def column(run_dir, name):
    return [(row["TotalEnvSteps"], row[name]) for row in rows_in(run_dir)]


def film(algo, itr, row):
    """Stands in for RecordVideo, and records cells that a tracker might stumble over."""
    (folder := logger.get_snapshot_dir() / "videos").mkdir(exist_ok=True)
    if itr == 0:
        (folder / "itr_0.mp4").symlink_to(folder.parent / "debug.log")
    if itr == 4:
        (folder / "itr_4.mp4").write_bytes(b"a film")
    for name, cell in {"Note": "text", "../Cost [$]": itr, "Lost": float("nan")}.items():
        logger.record_tabular(name, cell)


def uploaders():
    children = psutil.Process().children()
    return [child for child in children if "tracking.uploader" in " ".join(child.cmdline())]


def killed_and_resumed(track):
    """A run that ends with its uploader after five rows, of which its snapshot has four."""

    def die(algo, itr, row):
        if itr == 5 and not Path("died").exists():
            Path("died").touch()
            state = Path(f"run/tracker/{track}.json")
            wait_for(lambda: state.exists() and json.loads(state.read_text()).get("rows") == 4)
            (uploader,) = uploaders()
            uploader.send_signal(signal.SIGKILL)
            raise KeyboardInterrupt

    options = {"log_dir": "run", "snapshot_gap": 3, "track": track, "callbacks": [film, die]}
    with pytest.raises(KeyboardInterrupt) as caught:
        quick(n_itr=6, **options)
    assert f"--track {track}" in caught.value.__notes__[0]
    run_dir = quick(n_itr=7, resume=True, **options)
    assert (run_dir / "dropped_rows_1.csv").exists() and not uploaders()
    return run_dir


def test_mlflow_gets_a_killed_and_resumed_run_whole_and_once(server, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", server.url)
    run_dir = killed_and_resumed("mlflow")
    (run,) = server.runs("run")
    # As if the server had stored the last rows, and its reply had been lost.
    server.ask("runs/set-tag", {"run_id": run["run_id"], "key": "rlkit.rows", "value": "2"})
    rlkit.resume_experiment(run_dir, trusted=True, track="mlflow")
    (run,) = server.runs("run")
    assert run["status"] == "FINISHED" and "group" not in run["tags"]
    assert (run["params"]["batch_size"], run["params"]["env"]) == ("32", "CartPole-v1")
    assert (run["params"]["n_itr"], run["tags"]["now.n_itr"]) == ("6", "7")
    for name in "AverageReturn", "Time":  # a dropped row had another time
        assert server.history(run, name) == column(run_dir, name)
    assert [value for key, value in run["metrics"].items() if "Cost" in key] == [6]
    listed = server.ask(f"artifacts/list?run_id={run['run_id']}&path=videos")["files"]
    assert [file["path"] for file in listed] == ["videos/itr_4.mp4"]
    assert server.file(run, "params.pt") == (run_dir / "params.pt").read_bytes()


def wandb_records(run_dir):
    """What `wandb sync` would send. The files are LevelDB logs, in blocks of 32 KiB."""
    from wandb.proto.wandb_internal_pb2 import Record

    for file in sorted(run_dir.glob("tracker/wandb/offline-run-*/*.wandb")):
        data, place, parts = file.read_bytes(), 7, b""
        while (place := place + (left if (left := -place % 2**15) < 7 else 0)) < len(data):
            length, kind = struct.unpack_from("<HB", data, place + 4)
            parts += data[place + 7 : (place := place + 7 + length)]
            if kind in (1, 4):  # a whole record, or the last part of one
                yield Record.FromString(parts)
                parts = b""


def items_of(entries):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in entries}


def test_wandb_gets_a_killed_resumed_and_extended_run_whole_and_once():
    run_dir = killed_and_resumed("wandb")
    main(["resume", "run", "--trusted", "--n-itr", "8", "--track", "wandb"])
    records = list(wandb_records(run_dir))
    rows = [items_of(each.history.item) for each in records if each.HasField("history")]
    assert [(row["TotalEnvSteps"], row["Time"]) for row in rows] == column(run_dir, "Time")
    assert [row["Iteration"] for row in rows if "video.path" in row] == [4]
    runs = {(each.run.run_id, each.run.project) for each in records if each.HasField("run")}
    assert runs == {(json.loads(Path("run/metadata.json").read_text())["run_id"], "rlkit")}
    assert "TotalEnvSteps" in {each.metric.step_metric for each in records}
    assert items_of(item for each in records for item in each.config.update)["n_itr"] == 8
    assert "params.pt" in {file.path for each in records for file in each.files.files}
    newest = max(run_dir.glob("tracker/wandb/offline-run-*/files/params.pt"))
    assert (load_policy(newest).get_param_values() == load_policy("run").get_param_values()).all()


def test_a_run_that_goes_back_and_takes_another_course_is_a_new_tracked_run():
    options = {"n_itr": 3, "log_dir": "run", "snapshot_mode": "all", "track": "wandb"}
    run_dir = quick(**options)
    first = column(run_dir, "Time")
    shutil.copy(run_dir / "itr_0.pt", run_dir / "params.pt")
    quick(**options, batch_size=16, resume=True, allow_changes=True)
    by_run = {}
    for record in wandb_records(run_dir):
        if record.HasField("run"):
            points = by_run.setdefault(record.run.run_id, [])
        elif row := items_of(record.history.item):
            points.append((row["TotalEnvSteps"], row["Time"]))
    assert list(by_run.values()) == [first, column(run_dir, "Time")]


def test_a_hanging_tracker_changes_nothing_and_a_later_sweep_catches_up(
    server, nowhere, monkeypatch, capsys
):
    def until_it_hangs(row):
        if row["Iteration"] == 1 and not calls:
            calls.append(nowhere.accept()[0])

    calls, settings = [], {"algo": "vpg", "env": "CartPole-v1", "batch_size": 32, "n_envs": 2}
    nowhere.listen()
    with monkeypatch.context() as patch:
        patch.setattr("rlkit.experiment.tracking.process.SECONDS_TO_FINISH", 0.2)
        logger.add_tabular_output(until_it_hangs)
        tracked = quick(n_itr=3, track="mlflow")
    assert table(tracked) == table(quick(n_itr=3)) and not uploaders()
    assert "mlflow may lack" in capsys.readouterr().out
    calls[0].close()

    def sweep(**options):
        return rlkit.run_sweep(rlkit.train, [settings | {"n_itr": 3}], log_dir="study", **options)

    tracked = quick(n_itr=3, log_dir=sweep(dry_run=True)[0])
    monkeypatch.setenv("MLFLOW_TRACKING_URI", server.url)
    sweep(track="mlflow")
    (run,) = server.runs(tracked.name)
    assert run["tags"]["group"] == "study/algo=vpg,batch_size=32,env=CartPole-v1,n_envs=2"
    assert server.history(run, "AverageReturn") == column(tracked, "AverageReturn")
    sweep(track="mlflow")
    assert capsys.readouterr().out.endswith("1 finished earlier\n")


def test_nothing_in_a_runs_directory_turns_a_tracker_on(capsys):
    run_dir = quick()
    metadata = json.loads((run_dir / "metadata.json").read_text())
    metadata["settings"]["track"] = "mlflow"
    (run_dir / "metadata.json").write_text(json.dumps(metadata))
    (run_dir / "tracker").mkdir()
    (run_dir / "tracker/mlflow.json").write_text("{}")
    rlkit.resume_experiment(run_dir, n_itr=2)
    quick(n_itr=3, log_dir=run_dir, resume=True)
    assert capsys.readouterr().out.count("mlflow gets nothing from this call") == 2
    assert [file.read_text() for file in run_dir.glob("tracker/*")] == ["{}"]
    Path("variant.json").write_text('{"algo": "vpg", "env": "CartPole-v1", "track": "mlflow"}')
    with pytest.raises(ValueError, match="cannot set track"):
        rlkit.train(config="variant.json", **QUICK)


def test_an_unknown_or_missing_tracker_is_refused_before_the_run(monkeypatch):
    with pytest.raises(ValueError, match="track must be one of wandb, mlflow"):
        quick(track=True)
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(ValueError, match="extra 'wandb'"):
        quick(track="wandb")
    assert not Path("data").exists()
