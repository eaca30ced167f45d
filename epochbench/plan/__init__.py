"""Options to cases: what runs, where, and why a case cannot."""
