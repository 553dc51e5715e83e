"""The machine: cores, GPUs, memory, threads, child processes and the terminal."""
