"""Makes the engine's steps again with no engine, and probes the workload as one process."""
