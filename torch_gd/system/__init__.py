"""The runtime environment: JIT compilation, threads, memory, devices, files and distributed ranks."""
