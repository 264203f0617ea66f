"""Runs that a program drives: the plumbing commands, and `once`."""
