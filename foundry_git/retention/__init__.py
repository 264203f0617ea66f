"""Removing what finished runs leave: `archive`, `forget` and `prune`."""
