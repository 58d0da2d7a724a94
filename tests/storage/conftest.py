import sys

import platformdirs
import pytest

from tecajax.storage.pytorch.extras import EXTRA_PACKAGES


@pytest.fixture(autouse=True)
def cache_directory(tmp_path_factory, monkeypatch):
    """Gives each test an empty cache of converted models."""
    directory = tmp_path_factory.mktemp("cache")
    monkeypatch.setattr(platformdirs, "user_cache_path", lambda name: directory)
    return directory / "conversions"


@pytest.fixture
def block_pytorch(monkeypatch):
    """Makes PyTorch and the libraries that use it appear not to be installed."""
    for package in EXTRA_PACKAGES["torch"]:
        monkeypatch.setitem(sys.modules, package, None)
