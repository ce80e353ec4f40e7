"""Running Ray so that it talks to nothing but this machine."""

import os
import pickle
import shutil
import socket
import subprocess
import sys
import tempfile
import traceback
from contextlib import contextmanager
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

import cloudpickle

ROOT = Path(__file__).parent.parent
_LO_UP = ["sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def _own_network():
    """The start of a command that sees loopback alone, where the system allows that."""
    for flags in ("-n", "-rn") if shutil.which("unshare") else ():
        start = ["unshare", flags, *_LO_UP]
        if subprocess.run([*start, "true"], capture_output=True).returncode == 0:
            return start
    return []


@contextmanager
def python_on_loopback(*arguments, **options):
    """A Python process in which Ray asks no outside address who or where it is."""
    # Ray's sockets lie under RAY_TMPDIR, and their paths must be short.
    with (
        tempfile.TemporaryDirectory(prefix="r", dir="/tmp", ignore_cleanup_errors=True) as home,
        socket.socket() as nowhere,
    ):
        nowhere.bind(("127.0.0.1", 0))
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        environment = {key: value for key, value in os.environ.items() if key != "RAY_ADDRESS"} | {
            "PYTHONPATH": str(ROOT),
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": f"http://127.0.0.1:{nowhere.getsockname()[1]}",
        }
        command = [*_own_network(), sys.executable, *map(str, arguments)]
        with subprocess.Popen(command, env=environment, **options) as process:
            try:
                yield process
            except BaseException:
                process.terminate()
                raise


@contextmanager
def ray_cluster():
    """Gives `call(fn)`: `fn(cluster)` in a process whose RAY_ADDRESS names a cluster of 2 CPUs."""
    ours, theirs = Pipe()
    serving = "-m", "tests.loopback", theirs.fileno()
    with python_on_loopback(*serving, pass_fds=[theirs.fileno()]) as process, ours:
        theirs.close()

        def call(fn):
            ours.send_bytes(cloudpickle.dumps((os.getcwd(), fn)))
            if not ours.poll(600):
                process.terminate()
            result, failure = ours.recv()
            assert failure is None, failure
            return result

        yield call


def _serve(connection):
    import ray
    from ray.cluster_utils import Cluster

    head = {"num_cpus": 2, "include_dashboard": False, "object_store_memory": 10**8}
    cluster = Cluster(initialize_head=True, head_node_args=head)
    os.environ["RAY_ADDRESS"] = cluster.address
    try:
        while True:
            directory, fn = pickle.loads(connection.recv_bytes())
            os.chdir(directory)
            try:
                connection.send((fn(cluster), None))
            except Exception:
                connection.send((None, traceback.format_exc()))
    except EOFError:
        pass
    finally:
        ray.shutdown()
        cluster.shutdown()


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
