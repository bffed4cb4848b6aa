"""The simulated schedule, on cases that can be worked out by hand."""

import pytest

from evidence.benchmarks.scaling import JobTimes, simulated_s


@pytest.mark.parametrize(
  ("jobs", "speeds", "seconds"),
  [([1, 1, 1, 1], [1, 1], 2), ([1, 1, 1], [1, 1], 2), ([1], [1, 0.5], 2), ([1, 1, 1], [1, 0.5], 2), ([4, 1, 1], [1] * 8, 4)],
)
def test_a_kernel_waits_for_its_last_job(jobs, speeds, seconds):
  assert simulated_s(JobTimes([jobs, jobs], serial_s=0.5), speeds) == 2 * seconds + 0.5
