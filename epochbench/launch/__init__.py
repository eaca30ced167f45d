"""Cases to processes, on this machine or in a Slurm allocation."""
