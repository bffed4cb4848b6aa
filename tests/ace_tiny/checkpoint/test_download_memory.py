"""A small Mac gets a precision that fits, or is refused before the download."""

from types import SimpleNamespace
from unittest import mock

import psutil
import pytest

from ace_tiny.checkpoint import download_memory, hub
from ace_tiny.checkpoint.checkpoint import resident_bytes
from ace_tiny.checkpoint.locate import locate
from ace_tiny.checkpoint.model_choice import ModelChoice
from ace_tiny.checkpoint.quantizer import quantize
from ace_tiny.engine.engine import Engine
from ace_tiny.errors import Failure, as_flag
from ace_tiny.kernels import memory
from ace_tiny.storage import download_models
from ace_tiny.system import machine


class Downloading(Exception):
  pass


@pytest.mark.parametrize(
  ("gib", "choice", "cure"),
  [
    (8, {}, None),
    (8, {"dit": "xl-turbo"}, None),
    (8, {"dit": "xl-turbo", "precision": "fp16"}, "--precision int8-storage"),
    (4, {"dit": "xl-turbo"}, "smaller --dit"),
  ],
)
def test_a_mac_is_judged_before_the_download(monkeypatch, tmp_path, gib, choice, cure):
  monkeypatch.setenv("ACE_TINY_CACHE", str(tmp_path))
  monkeypatch.setattr(hub.HubNetwork, "fetch", mock.Mock(side_effect=Downloading))
  monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=gib << 30, available=1 << 30))
  for module in (download_memory, machine):
    monkeypatch.setattr(module, "sys", SimpleNamespace(platform="darwin"))
  with pytest.raises(Failure if cure else Downloading) as raised:
    locate(ModelChoice(**choice))
  assert not cure or cure in raised.value.worded(as_flag)
  dit = ModelChoice(**choice).dit
  for only_stores in (lambda: download_models(dit), lambda: quantize(tmp_path / "out", dit=dit)):
    with pytest.raises(Downloading):
      only_stores()


def test_auto_takes_the_smallest_precision_only_where_no_other_fits(monkeypatch, caplog):
  choice = ModelChoice("miniature", kernels="plain")
  usual = Engine(checkpoint := locate(choice), choice).ops
  monkeypatch.setattr(memory, "resident_bytes", lambda: 0)
  for short_bytes, precision in ((0, usual.precision), (1, "int8-storage")):
    monkeypatch.setattr(memory, "free_bytes", mock.Mock(return_value=resident_bytes(checkpoint, usual) - short_bytes))
    assert Engine(checkpoint, choice).ops.precision == precision
  assert caplog.text.count("int8-storage") == 1
