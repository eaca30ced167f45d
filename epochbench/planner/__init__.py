"""`epochbench plan` and `epochbench memory`: estimates for hardware that need not be here."""
