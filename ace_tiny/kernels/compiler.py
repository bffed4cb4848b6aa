from ace_tiny.kernels.cpu.runtime import clang as clang
