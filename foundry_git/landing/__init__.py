"""Bringing a candidate to its target: rebases, stacks, pull requests and checkouts."""
