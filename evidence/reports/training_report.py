"""Reports on the folder of a training run, finished or not."""

import statistics

import msgspec

from ace_tiny.audio.files import read_blocks
from ace_tiny.training.run_folder import RunFolder, StepEntry
from evidence.reports.page import Chart, Check, Excerpt, Mark, RunReport, Series, formatted
from evidence.reports.spectrogram import choose_excerpts, mp3

MAX_PREVIEW_S = 61


def read(folder: RunFolder, name: str) -> RunReport:
  record = folder.record()
  steps, losses = folder.steps(), folder.fixed_losses()
  done = max([0, *losses, *(entry.step for entry in steps)])
  skipped = sum(entry.skipped for entry in steps)
  before, after = losses.get(0), losses.get(max(losses, default=0))
  if before is None or after is None or len(losses) < 2:
    check = Check("loss", "not run", "there are not yet two checkpoints to compare")
  else:
    measure = f"the loss on the fixed batch at step {max(losses)}, which must be under that before training"
    check = Check("loss", "passed" if after < before else "failed", measure, after, before)
  previews = [step for step in losses if folder.preview(step).exists()]
  chosen = choose_excerpts(previews)
  return RunReport(
    title=f"Training: {name}",
    subtitle=record.preview_caption,
    outcome="unfinished" if record.settings.steps not in losses else "passed" if check.status == "passed" else "failed",
    notices=[f"{skipped} steps were skipped, because their gradients were not finite."] if skipped else [],
    checks=[check],
    figures={
      "Steps": f"{done} of {record.settings.steps}",
      "Clips": len(record.clips),
      "Loss before": before,
      "Loss after": after,
      "Seconds a step": statistics.median(entry.seconds for entry in steps) if steps else None,
      "Skipped steps": skipped,
    },
    chart=_chart(steps, losses, max(done, 1)),
    excerpts_title="Previews" if len(chosen) == len(previews) else f"{len(chosen)} of the {len(previews)} previews",
    excerpts=[
      Excerpt(f"Step {step}", f"loss {formatted(losses[step])}", mp3(read_blocks(folder.preview(step), max_s=MAX_PREVIEW_S)))
      for step in chosen
    ],
    provenance={**record.provenance, "weights": record.weights, "dataset": record.dataset}
    | msgspec.structs.asdict(record.settings),
    details={"clips": record.clips},
  )


def _chart(steps: list[StepEntry], losses: dict[int, float | None], end: int) -> Chart:
  def of(name: str) -> list[tuple[float, float]]:
    return [(entry.step, value) for entry in steps if (value := getattr(entry, name)) is not None]

  chart = Chart("By step", end, lambda step: f"{step:.0f}")
  fixed = [(step, loss) for step, loss in losses.items() if loss is not None]
  chart.plot("Loss", "", Series("each step", of("loss")), Series("fixed batch", fixed, "accent dots"), from_zero=False)
  chart.plot("Gradient norm", "before clipping", Series("", of("grad_norm"), "good"))
  chart.plot("Learning rate", "", Series("", of("learning_rate"), "accent"))
  skipped = [entry for entry in steps if entry.skipped]
  meaning = "a step whose gradients were not finite"
  marks = [Mark(each.step, None, "✕", meaning, f"step {each.step}: {', '.join(each.clips)}", "bad") for each in skipped]
  chart.mark("Skipped", marks)
  return chart
