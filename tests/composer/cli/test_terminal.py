import pytest

from composer.cli.terminal import StatusLine
from composer.protocol.control import Status


@pytest.mark.parametrize(
  ("status", "times"),
  [
    (Status(rtf=1.4), 1),
    (Status(rtf=0.9), 0),
    (Status(), 0),
    (Status(rtf=1.4, modelled_rtf=0.77), 0),
    (Status(rtf=1.4, banked_sections=1), 0),
  ],
)
def test_a_machine_that_is_too_slow_for_paced_play_is_told_of_the_bank_once(caplog, status, times):
  with StatusLine() as line:
    for _ in range(3):
      line.show(status)
  assert caplog.text.count("ace-tiny prepare") == times
