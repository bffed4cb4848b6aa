"""A take of an archive: a replay, a soak, or plain `play`."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import msgspec

from ace_tiny.checkpoint.choice import MINIATURE, SEEDED
from ace_tiny.units import SAMPLE_RATE
from composer import events
from composer.archive.reader import DamagedArchive, Take
from composer.cli.terminal import shortcomings
from composer.protocol.control import Status
from evidence.reports import timeline
from evidence.reports.charts import CLOCK_STEPS_S, Chart, clock
from evidence.reports.page import Check, Excerpt, Outcome, Run, shown
from evidence.reports.spectrogram import Cuttings, Spectrogram, spread
from evidence.results import LOCAL_FOLDERS

AROUND_JOIN_S = 3
SCREEN_S, MOST_SCREENS, SCREEN_COLUMNS = 900, 12, 1600


def figures(status: Status) -> Mapping[str, object]:
  loops = {"In loops": f"{shown(status.loop_s)} s"} if status.loop_s else {}
  counts = {"Gestures": status.gestures, "Worker restarts": status.worker_restarts, "Rejected sections": status.rejected_sections}
  return {
    "Played": clock(status.seconds),
    "Sections made": status.sections,
    "Measured RTF": status.rtf,
    "Least buffer": f"{shown(status.min_buffer_s)} s",
    "Underruns": status.underruns,
    "Fallback loops": status.fallback_loops,
    **loops,
  } | {name: count for name, count in counts.items() if count}


def read(take: Take, name: str) -> Run:
  status, opened, judged = take.status, take.opened, take.of(events.Judged)
  end_s = max(status.seconds, take.samples / SAMPLE_RATE)
  sections = timeline.played_sections(take, end_s)
  chart = Chart("Timeline", end_s or 1, clock, CLOCK_STEPS_S, min(max(1, end_s / SCREEN_S), MOST_SCREENS))
  joins = [pair for pair in pairwise(sections) if pair[1].start_s * SAMPLE_RATE < take.samples]
  timeline.add_causes(chart, take, sections)
  excerpts = _listen(take, chart, spread(joins)) if take.segments else []
  timeline.add_supply(chart, take, sections)

  notices = [words for name, words in shortcomings(status).items() if name == "error" or name in take.failed]
  if not take.whole:
    notices.append(f"The run was cut off or is still going. The archive has {clock(take.samples / SAMPLE_RATE)} of its sound.")
  if opened.composer == "ace" and opened.model in (MINIATURE, SEEDED):
    notices.append("These weights are untrained. They make noise, not music.")
  some = f"{len(excerpts)} of the {len(joins)} joins" if len(excerpts) < len(joins) else "Each join"
  return Run(
    title=f"{'Play' if not judged else 'Replay' if take.of(events.Sensed) else 'Soak'}: {name}",
    subtitle=sections[0].spliced.caption if sections else "",
    outcome=_outcome(take),
    notices=notices,
    checks=_checks(judged[-1].checks) if judged else [],
    figures=figures(status),
    chart=chart,
    excerpts_title=f"{some}, from {AROUND_JOIN_S} s before",
    excerpts=excerpts,
    provenance={
      "composer": opened.composer,
      "model": LOCAL_FOLDERS.sub("", opened.model),
      **({"dit": opened.dit} if opened.composer == "ace" else {}),
      **status.provenance,
      "seed": status.seed,
      "clock": f"virtual, with a modelled RTF of {status.modelled_rtf:g}" if status.modelled_rtf else "real",
      "pcm_sha256": status.pcm_sha256 or None,
    },
  )


def _outcome(take: Take) -> Outcome:
  """It fails whatever `replay --stored` does, but for a run that may still be going."""
  judged, ended = take.of(events.Judged), take.status.phase == "ended"
  if take.failed or (judged and not judged[-1].passed) or ((judged or ended) and not take.whole):
    return "failed"
  return "passed" if judged else "no verdict" if ended else "unfinished"


def _checks(stored: list[dict[str, Any]]) -> list[Check]:
  try:
    return msgspec.convert(stored, list[Check])
  except msgspec.ValidationError as error:
    raise DamagedArchive(f"its verdicts cannot be read ({error})") from error


def _listen(take: Take, chart: Chart, joins: list[tuple[timeline.Played, timeline.Played]]) -> list[Excerpt]:
  """Add the spectrogram to the chart, and cut out the joins."""
  middles, reach, at_sample = [round(new.start_s * SAMPLE_RATE) for _, new in joins], AROUND_JOIN_S * SAMPLE_RATE, 0
  cuttings = Cuttings([(max(0, middle - reach), min(middle + reach, take.samples)) for middle in middles])
  spectrogram = Spectrogram(round(chart.end * SAMPLE_RATE), round(SCREEN_COLUMNS * chart.screens))
  for pcm in take.sound():
    cuttings.hear(at_sample, pcm)
    spectrogram.hear(at_sample, pcm)
    at_sample += len(pcm)
  chart.lanes.append(spectrogram.lane())
  return [
    Excerpt(f"{clock(new.start_s)} · {old.name} → {new.name}", new.spliced.caption, mp3)
    for (old, new), mp3 in zip(joins, cuttings.mp3s, strict=True)
  ]
