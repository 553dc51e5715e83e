"""One package per dialect. A dialect translates and does nothing else."""
