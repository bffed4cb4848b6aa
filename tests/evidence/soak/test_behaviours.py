"""The hour-long runs of `python -m evidence.soak behaviours`, cut short and put together."""

from evidence.soak.behaviours import BEHAVIOURS, soaked


def test_with_the_behaviours_at_once_there_is_no_dip_and_no_loop_unpredicted():
  row = soaked(tuple(name for name in BEHAVIOURS if name not in ("peaks", "level drift")), 420)
  assert (row["failed"], row["dips"], row["unpredicted"]) == ([], 0, 0)
  assert row["trimmed_sections"] > 1 and row["rejected_sections"]


def test_the_guard_tail_alone_hides_the_endings_and_without_it_they_must_be_trimmed():
  guarded, unguarded = (soaked(("endings",), 240, guarded) for guarded in (True, False))
  assert (guarded["failed"], guarded["trimmed_sections"], guarded["rejected_sections"]) == ([], 0, 0)
  assert "whole" in unguarded["failed"] and unguarded["dips"] == 0
