"""Finding a run, whether it is live, archived or forgotten."""
