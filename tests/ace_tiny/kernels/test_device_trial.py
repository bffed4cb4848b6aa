"""OpenCL or WebGPU is chosen unasked only if it works, has room, and beats the CPU."""

import pytest

from ace_tiny.kernels import device_trial, devices
from ace_tiny.system import machine

# Stands in for the drivers. A number is a device's seconds, and anything else is what it does instead.
TIMING = """
import json, os, time
behaviour = json.loads(os.environ["BEHAVIOURS"]).get(os.environ["DEV"], "crash")
print("a driver's greeting")
if behaviour == "crash":
  os._exit(139)
seconds, free_bytes = (0.1, 2 * 10**9) if behaviour == "small" else (behaviour, None)
print(json.dumps({"name": os.environ["DEV"], "seconds": seconds, "free_bytes": free_bytes}))
"""


@pytest.mark.parametrize(
  ("behaviours", "last_targets"),
  [
    ('{"CPU": 2, "CL": 1}', ["CL", "CPU"]),
    ('{"CPU": 2, "CL": 1.5, "WEBGPU": 1}', ["WEBGPU", "CPU"]),
    ('{"CPU": 2, "CL": 3}', ["CPU"]),
    ('{"CPU": 2, "CL": "small"}', ["CPU"]),
  ],
)
def test_the_fastest_is_kept_until_a_driver_changes(monkeypatch, tmp_path, behaviours, last_targets):
  def tried(driver):
    monkeypatch.setattr(machine, "windows_graphics_drivers", lambda: [driver])
    return [target for target in devices._targets() if target not in devices.PREFERRED]

  (tmp_path / "timing.py").write_text(TIMING)
  monkeypatch.setattr(device_trial, "TIMING_MODULE", "timing")
  for name, value in {"PYTHONPATH": tmp_path, "ACE_TINY_CACHE": tmp_path, "BEHAVIOURS": behaviours}.items():
    monkeypatch.setenv(name, str(value))
  assert tried("Radeon 1") == last_targets
  monkeypatch.setenv("BEHAVIOURS", "{}")
  assert (tried("Radeon 1"), tried("Radeon 2")) == (last_targets, ["CPU"])
