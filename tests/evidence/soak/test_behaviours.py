"""The hour-long runs of `python -m evidence.soak behaviours`, cut short and put together."""

from evidence.soak.behaviours import BEHAVIOURS, soaked


def test_with_the_behaviours_at_once_there_is_no_dip_and_no_loop_unpredicted():
  row = soaked(tuple(name for name in BEHAVIOURS if name not in ("peaks", "level drift")), 700)
  assert (row["failed"], row["dips"], row["unpredicted"]) == ([], 0, 0)
  assert row["trimmed_sections"] > 1 and row["rejected_sections"]


def test_without_the_guard_the_endings_must_be_trimmed_or_else_are_heard():
  assert "whole" in soaked(("endings",), 240, guarded=False)["failed"]
  assert "dips" in soaked(("endings",), 60, guarded=False, checks=False)["failed"]
