"""A plan, its kinds of step, and the rules for its events. Nothing here does input or output."""
