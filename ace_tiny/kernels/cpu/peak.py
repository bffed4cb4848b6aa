from ace_tiny.kernels.cpu.kernels import peak_flops as peak_flops
