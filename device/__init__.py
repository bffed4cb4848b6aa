"""The accelerator: which one, at what precision, and the kernels that run on it."""

from device.environment import rename_tinygrad_settings

__all__: list[str] = []

rename_tinygrad_settings()
