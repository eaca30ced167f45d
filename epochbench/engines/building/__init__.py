"""Makes a workload's network, its blocks and its optimizer."""
