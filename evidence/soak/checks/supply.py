"""Checks that music came in time, and that the buffer behaved as its formulas say."""

from ace_tiny.units import SAMPLE_RATE
from composer.archive.history import History
from composer.daemon import events
from composer.daemon.conductor import LOOP_S, NEW_PREDICTION_S
from composer.daemon.summary import MOST_LOOP_SHARE
from evidence.soak.checks.verdict import Verdict, at_most, not_run
from evidence.soak.plan import SECTION_S
from evidence.soak.record import Record

MOST_DRY_ERROR_S = 0.1
MOST_LOOP_SHARE_WITH_FAULTS = 0.5
MOST_SLOPE_ERROR = 0.01
LEAST_SECTIONS, MOST_SPOILT = 8, 0.5
PACED_OVERHEAD_S = 1.0  # for each section: sending it, checking it and splicing it, on cores that may be busy


def underruns(record: Record) -> Verdict:
  return at_most(0, record.status.underruns, "times that the output had nothing to play")


def loops(record: Record) -> Verdict:
  """A loop is no gap, but it is no new music either. A short run can have more faults than any buffer covers."""
  status = record.status
  limit_s = min(MOST_LOOP_SHARE * status.seconds + _fault_cost_s(record), MOST_LOOP_SHARE_WITH_FAULTS * status.seconds)
  return at_most(limit_s, status.loop_s, "seconds of fallback loops", loops=status.fallback_loops)


def buffer(record: Record) -> Verdict:
  """With a worker that keeps up, and no faults, the limit is 0: the minimum buffer must stay above nothing."""
  status, last = record.status, record.positions[-1]
  rtf = 1 / (1 + (status.buffer_slope or 0))
  for_slowness_s = status.seconds * (1 - 1 / rtf) + LOOP_S if rtf > 1 else 0.0
  return at_most(
    for_slowness_s + _fault_cost_s(record),
    (last.played - last.head) / SAMPLE_RATE,
    "seconds of fallback loops, of which only a slow worker or a fault may be the cause",
    min_buffer_s=status.min_buffer_s,
  )


def _fault_cost_s(record: Record) -> float:
  """The time that the struck requests took, each rounded up to a whole loop."""
  asked_s = {request.serial: request.t_s for request in record.of(events.Requested)}
  ends: list[events.Composed | events.Discarded] = [*record.of(events.Composed), *record.of(events.Discarded)]
  return sum(end.t_s - asked_s[end.serial] + LOOP_S for end in ends if end.serial in record.plan.faults)


def dry(record: Record) -> Verdict:
  if record.plan.realtime or record.plan.faults:
    return not_run("the prediction is exact only on the virtual clock, with no faults")
  if record.status.trimmed_sections or record.status.rejected_sections:
    return not_run("sections were trimmed or rejected, which no prediction at the start can know")
  seconds, predicted_s = record.status.seconds, next((playing.dry_in_s for playing in record.of(events.Playing)), None)
  dry_s = next((position.committed / SAMPLE_RATE for position in record.positions if position.fallback_loops), None)
  if dry_s is None and predicted_s is not None and seconds - predicted_s < SECTION_S:
    return not_run("it was to run dry just before the ending, which is shorter than the sections that the prediction counts")
  error_s = abs((dry_s or seconds) - (predicted_s or seconds))
  return at_most(
    MOST_DRY_ERROR_S, error_s, "seconds between running dry and its prediction", predicted_s=predicted_s, dry_s=dry_s
  )


def warned(record: History) -> Verdict:
  """Each time that the buffer runs dry, the prediction that was in force must have said so."""
  predicted_s: float | None = None
  surprises_s, dry_s = [], set[float]()
  for event in record.events:
    match event:
      case events.Playing(at_s) | events.Predicted(at_s):
        predicted_s = at_s
      case events.WorkerLost():
        return not_run("a worker was lost, which nothing predicts")
      case events.Heard(position) if position.head < position.committed and position.committed / SAMPLE_RATE not in dry_s:
        dry_s.add(at_s := position.committed / SAMPLE_RATE)
        surprises_s += [at_s] if predicted_s is None or predicted_s > at_s + NEW_PREDICTION_S else []
  if not record.status.modelled_rtf:
    return not_run("the prediction is exact only on the virtual clock")
  return at_most(0, len(surprises_s), "times that the buffer ran dry unpredicted", ran_dry=len(dry_s), at_s=surprises_s[:20])


def whole(record: Record) -> Verdict:
  """A model that often ends before the guard tail does wastes work, and leaves traces of its fades at the joins."""
  spoilt = [each.trimmed for each in record.of(events.Spliced) if each.serial not in record.plan.faults]
  spoilt += [True for each in record.of(events.Rejected) if each.serial not in record.plan.faults]
  if len(spoilt) < LEAST_SECTIONS:
    return not_run(f"it needs {LEAST_SECTIONS} sections")
  return at_most(MOST_SPOILT, sum(spoilt) / len(spoilt), "the share of sections that were trimmed or rejected, faults apart")


def slope(record: Record) -> Verdict:
  """Over the sections that were appended whole at the first try: the samples gained, against the time that they took."""
  gained_s = busy_s = compose_s = took_s = 0.0
  end_sample = sections = 0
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
          gained_s, busy_s = gained_s + event.samples / SAMPLE_RATE, busy_s + event.t_s - asked_s
          compose_s, sections = compose_s + took_s, sections + 1
        end_sample = event.at_sample + event.samples
  if not sections:
    return not_run("no section was appended")
  rtf = compose_s / gained_s if record.plan.realtime else record.plan.assumed_rtf
  return at_most(
    MOST_SLOPE_ERROR + (sections * PACED_OVERHEAD_S / busy_s if record.plan.realtime else 0.0),
    abs(rtf * gained_s / busy_s - 1),
    "the relative error of 1 + slope against 1/RTF",
    slope=gained_s / busy_s - 1,
    formula=1 / rtf - 1,
  )
