import pytest

from tests.tracing.helpers import use_compiler


@pytest.fixture(params=["numpy", "numba"])
def compiler(request, monkeypatch):
    """Runs a test on each back end."""
    use_compiler(monkeypatch, request.param)
    return request.param
