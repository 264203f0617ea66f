"""Where commands run, and the work that is saved from there."""
