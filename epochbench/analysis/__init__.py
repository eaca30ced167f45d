"""What follows from saved runs: speedups, costs, regressions and pins. It needs no torch."""
