"""The gate, trust in fetched runs, verdicts on commits, and hooks."""
