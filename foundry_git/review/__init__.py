"""What a person reads: a run's situation, the inbox, diffs and reports."""
