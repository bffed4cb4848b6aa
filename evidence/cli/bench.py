"""`ace-tiny bench`: measures speed and memory, and prints a table."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, get_args

import click
from click.core import ParameterSource

from ace_tiny.checkpoint.locate import locate
from ace_tiny.checkpoint.model_choice import SEEDED, ModelChoice
from ace_tiny.cli.options import Seconds, json_option, model_options, print_json
from ace_tiny.errors import BadInput
from ace_tiny.kernels.precision import Precision
from ace_tiny.system import machine
from evidence.benchmarks.continuation.benchmark import ROWS, ContinuationBenchmark
from evidence.benchmarks.continuation.workload import CPU_SETTINGS, GPU_SETTINGS
from evidence.benchmarks.harness import Row
from evidence.cli.options import against_option
from evidence.reference import require_pytorch
from evidence.results import machine_line, model_label, record_option, record_result

PROFILE_LINES = 8
# What is said of a row that has the key. Bytes are shown as MB.
NOTES = {
  "share_of_peak": "{share_of_peak:.0%} of peak",
  "rtf": "RTF {rtf:.3g}",
  "first_seconds": "the first took {first_seconds:.1f} s",
  "slowdown": "{slowdown:.2f}x the best time per FLOP, scratch {scratch_bytes:.0f} MB, VAE {vae_growth_bytes:+.0f} MB",
  "device_bytes": "device {device_bytes:.0f} MB, host peak {peak_host_bytes:.0f} MB",
  "speedup": "{speedup:.2f}x diffusers ({peer_setting}: {peer_seconds:.4f} s)",
  "rel_rmse": "outputs differ by {rel_rmse:.1e}",
  "dit_error": "latents {dit_error:.1e} from FP32",
  "vae_error": "sound {vae_error:.1e}",
  "peer_dit_error": "diffusers' latents {peer_dit_error:.1e}",
  "peer_vae_error": "its sound {peer_vae_error:.1e}",
}


class ListOf(click.types.StringParamType):
  """A list of values with commas or spaces between them."""

  name = "list"

  def __init__(self, item_type: "click.ParamType[Any]"):
    self._item_type = item_type

  def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
    return tuple(dict.fromkeys(self._item_type.convert(part, param, ctx) for part in value.replace(",", " ").split() or [""]))


@click.command()
@model_options(SEEDED, adapters=False)
@click.option(
  "--precisions",
  type=ListOf(click.Choice(get_args(Precision), case_sensitive=False)),
  help="Several in one run.  [default: --precision if given; else bf16,int8, and fp32 on the block]",
)
@click.option("--rows", type=ListOf(click.Choice(ROWS, case_sensitive=False)), default=",".join(ROWS), help="What to measure.")
@click.option("--lengths", type=ListOf(Seconds(600)), default="10,30,60,180,600", help="Seconds of music in the sweep.")
@click.option("--repeats", type=click.IntRange(1, 1000), default=5, help="The most runs of each row.")
@click.option("--budget", type=Seconds(), default=40, help="Repeat a row only while its runs fit in this many seconds.")
@against_option("diffusers")
@click.option(
  "--peer-setting",
  type=click.Choice(sorted({*CPU_SETTINGS, *GPU_SETTINGS}), case_sensitive=False),
  help="Run the baseline this way.  [default: the fastest in a trial]",
)
@record_option
@json_option
@click.pass_context
def bench(
  ctx: click.Context,
  choice: ModelChoice,
  precisions: tuple[Precision, ...] | None,
  rows: tuple[str, ...],
  lengths: tuple[float, ...],
  repeats: int,
  budget: float,
  against: str | None,
  peer_setting: str | None,
  record: Path | None,
  as_json: bool,
) -> None:
  """Measure speed and memory, alone or against diffusers."""
  if ctx.get_parameter_source("precision") is not ParameterSource.DEFAULT:
    if precisions:
      raise BadInput("--precision and --precisions both choose the precision. Keep one.")
    precisions = (choice.precision,)
  if peer_setting and not against:
    raise BadInput("--peer-setting says how the baseline runs. Add --against diffusers.")
  if against:
    require_pytorch()
  passes = dict.fromkeys(precisions or ("bf16", "int8"), rows)
  if not precisions and "block" in rows:
    passes["fp32"] = ("block",)

  checkpoint = locate(choice)
  measured = []
  click.echo(machine_line(), err=as_json)
  with ContinuationBenchmark(checkpoint, choice, lengths, repeats, budget, bool(against), peer_setting) as benchmark:
    for precision, names in passes.items():
      for row in benchmark.measure(precision, names):
        click.echo("\n".join(_table_lines(row)), err=as_json)
        measured.append(row)
    report = {
      "passed": all(row.get("agrees", True) for row in measured),
      "hardware": machine.describe(),
      "provenance": {key: value for key, value in benchmark.provenance.items() if key not in ("precision", "kernels")},
      "peer": benchmark.baseline.describe() if benchmark.baseline else None,
      "rows": measured,
    }
  record_result(record, f"bench {model_label(choice, checkpoint.fingerprint)} {peer_setting or ''}", report)
  if as_json:
    print_json(report)
  ctx.exit(0 if report["passed"] else 1)


def _table_lines(row: Row) -> Iterator[str]:
  notes = []
  if "flop" in row:
    notes.append(f"{row['flop'] / row['seconds'] / 1e9:.0f} GFLOP/s")
  for key, text in NOTES.items():
    if row.get(key) is not None:
      notes.append(text.format_map(row | {name: value / 1e6 for name, value in row.items() if name.endswith("_bytes")}))
  if not row.get("agrees", True):
    notes.append("THE OUTPUTS DISAGREE")
  yield f"{row['name']:<14}{row['precision']:<13}{row['seconds']:>9.4f} s  {', '.join(notes)}".rstrip()
  for kernel in row.get("profile", ())[:PROFILE_LINES]:
    rate = kernel["flop"] / (kernel["seconds"] or 1) / 1e9
    yield f"  {kernel['seconds'] / row['seconds']:>4.0%}  {kernel['kernel']} x {kernel['launches']}, {rate:.0f} GFLOP/s"
