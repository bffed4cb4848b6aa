"""Gives each test its own sockets and, if it asks, its own cache."""

import tempfile

import pytest


@pytest.fixture(autouse=True)
def runtime(monkeypatch):
  """Each test has its own sockets, under a path that is short enough for them."""
  with tempfile.TemporaryDirectory(prefix="ace") as folder:
    monkeypatch.setenv("XDG_RUNTIME_DIR", folder)
    yield folder


@pytest.fixture
def cache(monkeypatch, tmp_path_factory):
  folder = tmp_path_factory.mktemp("cache")
  monkeypatch.setenv("ACE_TINY_CACHE", str(folder))
  return folder
