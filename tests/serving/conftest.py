import pytest

from hub_server import hub
from tuned_students import tune_labels, tune_with_tools

__all__ = ["hub"]


@pytest.fixture(scope="session")
def labelled(served_home):
    return tune_labels(served_home)


@pytest.fixture(scope="session")
def with_tools(served_home):
    return tune_with_tools(served_home)


@pytest.fixture(autouse=True)
def _no_proxy(monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
