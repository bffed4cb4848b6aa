"""Runs acestep.cpp's `ace-synth` on one track. It is timed by its own log, which leaves out loading."""

import json
import os
import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ace_tiny.errors import Failure
from ace_tiny.units import Floats
from evidence.benchmarks.continuation.workload import SEED
from evidence.benchmarks.harness import TUNED_MALLOC, TimedRun

LOG = re.compile(
  r"DiT backend: (?P<backend>\S+) \(CPU threads: (?P<threads>\d+)\)"
  r".*\[DiT-Generate\] Total: (?P<sampler>[\d.]+) ms"
  r".*\[VAE-Decode Batch0\] Decode: (?P<decoder>[\d.]+) ms",
  re.DOTALL,
)


@dataclass(frozen=True)
class GgmlResult:
  """What `ace-synth` logged and dumped."""

  backend: str
  threads: int
  condition: Floats
  stages: dict[str, TimedRun]  # the sampler and the decoder


def synthesize(program: Path, dit: Path, duration_s: int) -> GgmlResult:
  """Makes a track. The other networks are those in the folder of `dit`."""
  fields = {"caption": "warm synthwave, night drive", "lyrics": "[Instrumental]", "output_format": "wav32"}
  with tempfile.TemporaryDirectory() as name:
    folder = Path(name)
    request = folder / "request.json"
    request.write_text(json.dumps(fields | {"duration": duration_s, "seed": SEED, "synth_model": dit.name}))
    command = [program.absolute(), "--models", dit.parent, "--request", request, "--dump", folder]
    run = subprocess.run(list(map(str, command)), env=os.environ | TUNED_MALLOC, capture_output=True, text=True, check=False)

    log = LOG.search(run.stderr)
    if run.returncode or not log:
      last = run.stderr.strip().rpartition("\n")[2] or f"exit code {run.returncode}"
      raise Failure(f"{program} timed no track ({last}). Give acestep.cpp's ace-synth, and --model full-size GGUF files.")
    outputs = {"sampler": _read_dump(folder / "dit_output.bin"), "decoder": _read_dump(folder / "vae_audio.bin").T}
    stages = {stage: TimedRun(float(log[stage]) / 1000, output) for stage, output in outputs.items()}
    return GgmlResult(log["backend"], int(log["threads"]), _read_dump(folder / "enc_hidden.bin"), stages)


def _read_dump(path: Path) -> Floats:
  """The number of axes and their sizes, as int32, come before the values."""
  words = np.fromfile(path, np.int32)
  return words[1 + words[0] :].view(np.float32).reshape(words[1 : 1 + words[0]])
