"""Choosing the runs to drive: `resume`, the landing queue, and `--detach`."""
