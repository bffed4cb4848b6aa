import pytest

from evidence.benchmarks.training.__main__ import compare_steps

MEASURED = {"precision": "bf16", "seconds": 2.0, "loss": 4.0, "grad_norm": 1.0, "peak_host_bytes": 300, "device_bytes": 100}


@pytest.mark.parametrize(("device_bytes", "share"), [(None, 0.5), (400, 0.25)])
def test_memory_is_compared_where_the_weights_are(device_bytes, share):
  row = compare_steps(MEASURED, "bf16", MEASURED | {"seconds": 1.0, "peak_host_bytes": 600, "device_bytes": device_bytes})
  assert (row["speedup"], row["memory_share"], row["agrees"]) == (0.5, share, True)


@pytest.mark.parametrize("change", [{"loss": 4.4}, {"grad_norm": 0.9}, {"grad_norm": float("nan")}])
def test_a_baseline_that_computes_something_else_disagrees(change):
  assert not compare_steps(MEASURED, "bf16", MEASURED | change)["agrees"]
