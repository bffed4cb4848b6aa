"""The ways to run diffusers that the benchmark tries. This module does not import torch."""

CPU_SETTINGS = ("bf16", "bf16-packed", "fp32", "fp32-packed")  # packed: the weights are reordered once for oneDNN
GPU_SETTINGS = ("bf16", "bf16-compiled")
TORCH_DEVICES = {"CPU": "cpu", "CUDA": "cuda", "NV": "cuda", "AMD": "cuda", "METAL": "mps"}

# By default glibc returns each large activation to the system, and then faults its pages in again.
TUNED_MALLOC = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 31), "MALLOC_ARENA_MAX": "1"}

# When ace-tiny is held to AVX2, so are PyTorch's three sources of kernels.
AVX2_ONLY = {"ATEN_CPU_CAPABILITY": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2", "MKL_ENABLE_INSTRUCTIONS": "AVX2"}
