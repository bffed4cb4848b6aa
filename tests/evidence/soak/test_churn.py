import pytest

from evidence.soak.churn import ServerSample, judged

LEVEL = ServerSample(server_bytes=80_000_000, model_bytes=300_000_000, handles=30, disk_bytes=60_000_000, model_pid=7)


def test_level_memory_passes_only_if_every_job_was_cancelled():
  assert [judged([LEVEL] * 20, cancelled)["passed"] for cancelled in (200, 199)] == [True, False]


@pytest.mark.parametrize(
  ("name", "each_wave"), [("server_bytes", 1e6), ("model_bytes", 1e6), ("disk_bytes", 1e6), ("handles", 1), ("model_pid", 1)]
)
def test_a_leak_fails_and_so_does_a_new_process(name, each_wave):
  readings = [LEVEL._replace(**{name: getattr(LEVEL, name) + wave * each_wave}) for wave in range(20)]
  assert not judged(readings, 200)["passed"]
