"""The choices of `--precision` and `--kernels`, kept apart from tinygrad so that `--help` stays quick."""

from typing import Literal

Precision = Literal["auto", "fp32", "fp16", "bf16", "int8-storage", "int8"]
KernelChoice = Literal["auto", "tuned", "plain"]
