import pytest

from composer.cli.terminal import StatusLine
from composer.protocol.control import Status

CPU = {"backend": "ace", "device": "CPU::x86_64,native", "precision": "bf16"}


@pytest.mark.parametrize(
  ("rtf", "provenance", "times"),
  [
    (1.4, CPU, 1),
    (0.9, CPU, 0),
    (None, CPU, 0),
    (1.4, CPU | {"precision": "int8-storage"}, 1),
    (1.4, CPU | {"precision": "int8"}, 0),
    (1.4, CPU | {"device": "CUDA"}, 0),
    (1.4, CPU | {"backend": "sa3"}, 0),
  ],
)
def test_a_cpu_that_is_too_slow_is_told_of_int8_once(caplog, rtf, provenance, times):
  with StatusLine() as line:
    for _ in range(3):
      line.show(Status(rtf=rtf, provenance=provenance))
  assert caplog.text.count("--precision int8") == times
