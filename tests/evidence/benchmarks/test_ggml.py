"""acestep.cpp cannot run the miniature, so a script stands in for it, and dumps what the official model gave."""

import json
import struct

import pytest
from click.testing import CliRunner

from evidence.benchmarks.ggml import main
from tests.material import case

SAMPLED, DECODED = case("sample_text2music"), case("vae_decode")
LOG = """
[Load] TextEncoder backend: CPU (CPU threads: 1)
[Load] DiT backend: CPU (CPU threads: {threads})
[Store] Load DiT: 7063 ms
[DiT-Generate] Total: 14569.1 ms (14569.1 ms/sample)
[Store] Load VAE-Dec: 1173 ms
[VAE-Decode Batch0] Decode: 29210.2 ms
"""


def run_benchmark(folder, log):
  dumps = {"enc_hidden": SAMPLED["condition"], "dit_output": DECODED["latents"], "vae_audio": DECODED["pcm"]}
  for name, [values] in dumps.items():
    (folder / f"{name}.bin").write_bytes(struct.pack("<3i", 2, *values.shape) + values.astype("<f4").tobytes())
  program = folder / "ace-synth"
  program.write_text(f'#!/bin/sh\ncp "$(dirname "$0")"/*.bin "$6"\necho "{log}" >&2\n')
  program.chmod(0o755)
  return CliRunner().invoke(main, [str(program), "--model", "miniature", "--precision", "fp32", "--repeats", "1"])


def test_only_the_stage_whose_output_is_the_official_one_agrees(tmp_path):
  result = run_benchmark(tmp_path, LOG.format(threads=1024))
  report = json.loads(result.stdout)
  assert [row["name"] for row in report["rows"] if row["agrees"]] == ["decoder"]
  assert [row["peer_seconds"] for row in report["rows"]] == pytest.approx([14.5691, 29.2102])
  assert (result.exit_code, report["passed"]) == (1, False)


@pytest.mark.parametrize(
  ("log", "words"), [(LOG.format(threads=0), "takes 0 of the"), ("FATAL: no models", "timed no track (FATAL: no models)")]
)
def test_a_baseline_that_is_held_back_or_fails_gives_no_ratio(tmp_path, log, words):
  result = run_benchmark(tmp_path, log)
  assert (result.exit_code, result.stdout) == (1, "") and words in result.stderr
