import signal

import pytest
import torch

from rlkit import set_seed
from rlkit.logger import state

# A shell starts a background job with SIGINT ignored, and the tests' processes would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True, scope="session")
def kernel_cache(tmp_path_factory, worker_id):
    """The tests share one cache of compiled kernels, which is empty at first and not the user's."""
    folder = tmp_path_factory.getbasetemp()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NUMBA_CACHE_DIR", str(folder if worker_id == "master" else folder.parent))
        yield


@pytest.fixture(autouse=True)
def fresh_start(tmp_path, monkeypatch):
    """Each test is seeded, has a logger of its own, and works in a folder of its own."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))
    torch.set_num_threads(1)
    set_seed(0)
    state.states[:] = [state.State()]
