"""ace-tiny from Python. Run it as `python examples/library.py FOLDER [MODEL]`; the model `pocket` needs no download."""

import sys
from pathlib import Path

from ace_tiny import Model, Request
from composer import stream

folder, model = Path(sys.argv[1]), Model(*sys.argv[2:3])
folder.mkdir(parents=True, exist_ok=True)

# Two takes, from seeds 7 and 8.
takes = model.generate(Request("slow piano, rain on a window", duration=8, seed=7, synth_batch_size=2))
for take in takes:
  take.save(folder / f"piano-{take.request.seed}.flac")

# Four seconds more of the first, straight from its latents. The model is still loaded.
[longer] = model.generate(
  Request("piano and cello", task_type="repaint", repainting_start=8, repainting_end=12, seed=1),
  source=takes[0].latents,
  progress=lambda stage, done, total: print(stage, done, total, file=sys.stderr),
)
longer.save(folder / "longer.mp3")

# Continuous music, one section for each caption.
for pcm in stream(model, ["warm synthwave", "warm synthwave, driving drums"], seed=3):
  print(f"{len(pcm) / 48_000:.1f} s")
