"""The checks that judge a soak's record, and its report. docs/reference/soak.md says what passes each.

A new check goes in CHECKS, and needs a run in failing_runs.py that fails it.
"""

import itertools
import math
import statistics
from collections.abc import Callable
from typing import Any

import numpy as np

from ace_tiny.units import SAMPLE_RATE
from composer import events
from composer.archive.reader import RunHistory
from composer.music.acceptance import LOOP_S
from composer.music.forecast import NEW_PREDICTION_S
from composer.music.loudness import HOP_S, HOP_SAMPLES, TARGET_LUFS, lufs
from composer.status import MAX_LOOP_SHARE
from evidence.music import checks as music
from evidence.soak.plan import SECTION_S
from evidence.soak.run import SoakRecord
from evidence.verdict import Verdict, at_most, not_run, underruns, with_verdicts

SILENT_LUFS = -60.0
MAX_GAP_S = 2.0
MAX_BEND_RATIO = 3.0
JOIN_HOPS = 3  # each way, which covers a loop's crossfade
NEARBY_HOPS = round(1 / HOP_S)
STRETCH_HOPS = round(300 / HOP_S)
SHORT_TERM_HOPS = round(3 / HOP_S)
MAX_LOUDNESS_LU = 2.0
MAX_PEAK_DB = -1.0

MAX_DRY_ERROR_S = 0.1
MAX_LOOP_SHARE_WITH_FAULTS = 0.5
MAX_SLOPE_ERROR = 0.01
MIN_SECTIONS = 8
MAX_SPOILT_SHARE = 0.5
PACED_OVERHEAD_S = 1.0  # for each section: sending it, checking it and splicing it, on cores that may be busy

MAX_GAIN_DELAY_S = 0.05
MAX_SECTION_TIME_S = 8.0  # Any slower, the buffer would not cover a miss and a refill.

MAX_MEMORY_GROWTH = 0.05
MIN_LIFE_S = 480.0  # Memory rises and falls with each section, so a quarter must hold several.
LONG_LIFE_S = 3600.0
SHORT_LIFE_BYTES = 32 << 20  # Three sections: over a few minutes the buffer's level does not average out.


# Audio.


def silence(record: SoakRecord) -> Verdict:
  sounding = np.flatnonzero(lufs(np.array(record.audio.power)) > SILENT_LUFS)
  gaps = np.diff(sounding, prepend=-1, append=len(record.audio.power)) - 1
  return at_most(MAX_GAP_S, gaps.max() * HOP_S, "the longest gap, in seconds")


def finite(record: SoakRecord) -> Verdict:
  return at_most(0, record.audio.not_finite, "samples that are not finite")


def clicks(record: SoakRecord) -> Verdict:
  bend = np.array(record.audio.bend)
  ratios = []
  for hop in (sample // HOP_SAMPLES for sample in _joins(record)):
    if NEARBY_HOPS <= hop < len(bend) - NEARBY_HOPS:
      nearby = max(bend[hop - NEARBY_HOPS : hop - JOIN_HOPS].max(), bend[hop + JOIN_HOPS : hop + NEARBY_HOPS].max(), 1e-6)
      ratios.append(bend[hop - JOIN_HOPS : hop + JOIN_HOPS].max() / nearby)
  if not ratios:
    return not_run("no join was played")
  return at_most(MAX_BEND_RATIO, max(ratios), "the sharpest bend at a join, over the sharpest near it", joins=len(ratios))


def loudness(record: SoakRecord) -> Verdict:
  if not (count := len(record.audio.power) // SHORT_TERM_HOPS):
    return not_run("the run is too short")
  short_term = lufs(np.array(record.audio.power)[: count * SHORT_TERM_HOPS].reshape(count, -1).mean(axis=1))
  stretches = np.array_split(short_term, max(1, len(record.audio.power) // STRETCH_HOPS))
  worst = max(abs(np.median(stretch) - TARGET_LUFS) for stretch in stretches)
  return at_most(MAX_LOUDNESS_LU, worst, f"LU from {TARGET_LUFS:g} LUFS, in the worst five minutes")


def peak(record: SoakRecord) -> Verdict:
  return at_most(MAX_PEAK_DB, 20 * math.log10(record.audio.peak + 1e-9), "true peak, in dBTP")


def _joins(record: SoakRecord) -> list[int]:
  """On the output's clock: where a section begins, and where a fallback loop jumps back."""
  loops = [
    after.committed + before.played - before.head
    for before, after in itertools.pairwise(record.positions)
    if after.fallback_loops > before.fallback_loops
  ]
  return loops + [record.output_sample(spliced.at_sample) for spliced in record.of(events.Spliced) if spliced.at_sample]


# Supply: music came in time, and the buffer behaved as its formulas say.


def loops(record: SoakRecord) -> Verdict:
  """A loop is no gap, but it is no new music either. A short run can have more faults than any buffer covers."""
  status = record.status
  limit_s = min(MAX_LOOP_SHARE * status.seconds + _fault_cost_s(record), MAX_LOOP_SHARE_WITH_FAULTS * status.seconds)
  return at_most(limit_s, status.loop_s, "seconds of fallback loops", loops=status.fallback_loops)


def buffer(record: SoakRecord) -> Verdict:
  """With a worker that keeps up, and no faults, the limit is 0: the minimum buffer must stay above nothing."""
  status = record.status
  last = record.positions[-1]
  rtf = 1 / (1 + (status.buffer_slope or 0))
  for_slowness_s = status.seconds * (1 - 1 / rtf) + LOOP_S if rtf > 1 else 0.0
  return at_most(
    for_slowness_s + _fault_cost_s(record),
    (last.played - last.head) / SAMPLE_RATE,
    "seconds of fallback loops, of which only a slow worker or a fault may be the cause",
    min_buffer_s=status.min_buffer_s,
  )


def _fault_cost_s(record: SoakRecord) -> float:
  """The time that the struck requests took, each rounded up to a whole loop."""
  asked_s = {request.serial: request.t_s for request in record.of(events.Requested)}
  ends: list[events.Composed | events.Discarded] = [*record.of(events.Composed), *record.of(events.Discarded)]
  return sum(end.t_s - asked_s[end.serial] + LOOP_S for end in ends if end.serial in record.plan.faults)


def dry(record: SoakRecord) -> Verdict:
  """The buffer first ran dry when the start of the run predicted it."""
  if record.plan.realtime or record.plan.faults:
    return not_run("the prediction is exact only on the virtual clock, with no faults")
  if record.status.trimmed_sections or record.status.rejected_sections:
    return not_run("sections were trimmed or rejected, which no prediction at the start can know")

  seconds = record.status.seconds
  predicted_s = next((playing.dry_in_s for playing in record.of(events.Playing)), None)
  dry_s = next((position.committed / SAMPLE_RATE for position in record.positions if position.fallback_loops), None)
  if dry_s is None and predicted_s is not None and seconds - predicted_s < SECTION_S:
    return not_run("it was to run dry just before the ending, which is shorter than the sections that the prediction counts")
  error_s = abs((dry_s or seconds) - (predicted_s or seconds))
  return at_most(MAX_DRY_ERROR_S, error_s, "seconds between running dry and its prediction", predicted_s=predicted_s, dry_s=dry_s)


def warned(record: RunHistory) -> Verdict:
  """Each time that the buffer runs dry, the prediction that was in force must have said so."""
  predicted_s: float | None = None
  predictions_s: dict[float, float | None] = {}  # by the time at which it ran dry
  for event in record.events:
    match event:
      case events.Playing(at_s) | events.Predicted(at_s):
        predicted_s = at_s
      case events.WorkerLost():
        return not_run("a worker was lost, which nothing predicts")
      case events.Heard(position) if position.head < position.committed:
        predictions_s.setdefault(position.committed / SAMPLE_RATE, predicted_s)

  if not record.status.modelled_rtf:
    return not_run("the prediction is exact only on the virtual clock")
  missed_s = [dry_s for dry_s, said_s in predictions_s.items() if said_s is None or said_s > dry_s + NEW_PREDICTION_S]
  return at_most(0, len(missed_s), "times that the buffer ran dry unpredicted", ran_dry=len(predictions_s), at_s=missed_s[:20])


def whole(record: SoakRecord) -> Verdict:
  """A model that often ends before the guard tail does wastes work, and leaves traces of its fades at the joins."""
  spoilt = [each.trimmed for each in record.of(events.Spliced) if each.serial not in record.plan.faults]
  spoilt += [True for each in record.of(events.Rejected) if each.serial not in record.plan.faults]
  if len(spoilt) < MIN_SECTIONS:
    return not_run(f"it needs {MIN_SECTIONS} sections")
  return at_most(MAX_SPOILT_SHARE, sum(spoilt) / len(spoilt), "the share of sections that were trimmed or rejected, faults apart")


def slope(record: SoakRecord) -> Verdict:
  """Over the sections that were appended whole at the first try: the samples gained, against the time that they took."""
  appended = []  # for each: the seconds gained, spent in all, and spent composing
  took_s = 0.0
  end_sample = 0
  asked_s: float | None = None
  for event in record.events:
    match event:
      case events.Requested():
        asked_s = event.t_s
      case events.WorkerLost():
        asked_s = None
      case events.Composed():
        took_s = event.timing.prepare_s + event.timing.compose_s
      case events.Spliced():
        if asked_s is not None and 0 < event.at_sample == end_sample and not (event.trimmed or event.final):
          appended.append((event.samples / SAMPLE_RATE, event.t_s - asked_s, took_s))
        end_sample = event.at_sample + event.samples
  if not appended:
    return not_run("no section was appended")

  gained_s, busy_s, compose_s = map(sum, zip(*appended, strict=True))
  rtf = compose_s / gained_s if record.plan.realtime else record.plan.assumed_rtf
  return at_most(
    MAX_SLOPE_ERROR + (len(appended) * PACED_OVERHEAD_S / busy_s if record.plan.realtime else 0.0),
    abs(rtf * gained_s / busy_s - 1),
    "the relative error of 1 + slope against 1/RTF",
    slope=gained_s / busy_s - 1,
    formula=1 / rtf - 1,
  )


# Steering: how soon a command is heard.


def gain(record: SoakRecord) -> Verdict:
  delays_s = record.steering.gain_delays_s if record.steering else []
  if not delays_s:
    return not_run("it needs --steer, and half a minute")
  median_s = statistics.median(delays_s)
  return at_most(MAX_GAIN_DELAY_S, median_s, "median seconds to a mute", commands=len(delays_s), longest_s=max(delays_s))


def caption(record: SoakRecord) -> Verdict:
  """T runs from a request to its splice. The daemon aims by the slowest of the last few, so the limit takes the slowest."""
  if not (record.steering and record.steering.captions):
    return not_run("it needs --steer, and half a minute")

  sent = dict(record.steering.captions)
  requests = {request.serial: request for request in record.of(events.Requested)}
  frame_samples = record.of(events.WorkerReady)[0].geometry.frame_samples
  delays_s, times_s, surprises_s = [], [], []
  for spliced in record.of(events.Spliced)[1:]:
    request = requests[spliced.serial]
    if command := sent.pop(spliced.caption, None):
      heard_samples, promised_s = command
      delays_s.append((record.output_sample(request.start_frame * frame_samples) - heard_samples) / SAMPLE_RATE)
      surprises_s.append(delays_s[-1] - (promised_s or 0.0))
    times_s.append(spliced.t_s - request.t_s)

  if not times_s or statistics.median(times_s) > MAX_SECTION_TIME_S:
    return not_run("the worker was too slow to cut ahead")
  return at_most(
    1.2 * max(times_s) + 1.5,
    statistics.median(delays_s + [record.plan.seconds] * len(sent)),  # One that never came waited for the whole run.
    "median seconds to a new caption, against 1.2 T + 1.5 s",
    commands=len(record.steering.captions),
    never_heard=len(sent),
    delays_s=[round(delay_s, 3) for delay_s in delays_s],
    times_s=[round(time_s, 3) for time_s in times_s],
    later_than_promised_s=[round(surprise_s, 3) for surprise_s in surprises_s],
  )


# Processes: they saw the run through, held no more at its end than early on, and are gone.


def finished(record: SoakRecord) -> Verdict:
  intact = not record.status.error and record.audio.digest.hexdigest() == record.status.pcm_sha256
  missing = abs(round(record.plan.seconds * SAMPLE_RATE) - (record.audio.samples if intact else 0))
  return at_most(0, missing / SAMPLE_RATE, "seconds missing, or all of them after an error or with another digest")


def faults(record: SoakRecord) -> Verdict:
  if not record.plan.faults:
    return not_run("no faults were asked for")
  last = math.inf
  if record.status.fallback_loops and finished(record).status == "passed":  # Loops took the place of the later requests.
    last = record.of(events.Requested)[-1].serial - 1
  planned = sum(len(kinds) for serial, kinds in record.plan.faults.items() if serial <= last)
  return at_most(
    0, max(0, planned - record.fired.total()), "planned faults that never fired", fired=dict(sorted(record.fired.items()))
  )


def orphans(record: SoakRecord) -> Verdict:
  return at_most(0, record.orphans, "processes left running")


def memory(record: SoakRecord) -> Verdict:
  if not (trends := _trends(record, "memory", statistics.mean)):
    return not_run(f"a trend needs {MIN_LIFE_S:g} s")
  limits = [
    (MAX_MEMORY_GROWTH + (trend["life_s"] < LONG_LIFE_S) * SHORT_LIFE_BYTES / trend["early"], trend["late"] / trend["early"] - 1)
    for trend in trends.values()
  ]
  limit, growth = min(limits, key=lambda pair: pair[0] - pair[1])
  return at_most(limit, growth, "the share by which a process's resident bytes grew", **trends)


def device(record: SoakRecord) -> Verdict:
  held = [composed.device_bytes for composed in record.of(events.Composed) if composed.device_bytes]
  if len(held) < MIN_SECTIONS:
    return not_run(f"a trend needs {MIN_SECTIONS} sections from a back end with a device")
  early, late = _quarters(held, max)
  return at_most(MAX_MEMORY_GROWTH, late / early - 1, "the share by which the bytes on the device grew", early=early, late=late)


def handles(record: SoakRecord) -> Verdict:
  return _gained(record, "handles")


def threads(record: SoakRecord) -> Verdict:
  return _gained(record, "threads")


def _gained(record: SoakRecord, quantity: str) -> Verdict:
  if not (trends := _trends(record, quantity, statistics.median)):
    return not_run(f"a trend needs {MIN_LIFE_S:g} s")
  return at_most(0, max(trend["late"] - trend["early"] for trend in trends.values()), f"{quantity} gained by a process", **trends)


def _trends(record: SoakRecord, quantity: str, average: Callable[[list[int]], float]) -> dict[str, dict[str, int]]:
  trends = {}
  for role, life in record.lives.items():
    life_s = round(life[-1].played_s - life[0].played_s)
    if life_s >= MIN_LIFE_S:
      early, late = _quarters([getattr(sample, quantity) for sample in life], average)
      trends[role] = {"life_s": life_s, "early": early, "late": late}
  return trends


def _quarters(values: list[int], average: Callable[[list[int]], float]) -> tuple[int, int]:
  """The averages of the second quarter and of the last. The first is the warm-up."""
  quarter = len(values) // 4
  return round(average(values[quarter : 2 * quarter])), round(average(values[-quarter:]))


CHECKS = (
  *(finished, faults),
  *(underruns, loops, buffer, dry, warned, whole, slope),
  *(silence, finite, clicks, loudness, peak),
  *(gain, caption),
  *(memory, device, handles, threads, orphans),
)


def report(record: SoakRecord) -> dict[str, Any]:
  """The run's status with every verdict, the musical ones too."""
  rescaled = {serial for serial, faults in record.plan.faults.items() if {"loud", "quiet"} & set(faults)}
  verdicts = {check.__name__: check(record) for check in CHECKS} | music.verdicts(record, record.features, rescaled)
  return with_verdicts(record.status, verdicts) | {
    "longest_gap_s": verdicts["silence"].value,
    "faults": record.fired.total(),
    "wall_s": record.wall_s,
    "cpu_percent": round(statistics.mean(record.cpu_percents), 1),
    "least_cpu_percent": min(record.cpu_percents),
  }
