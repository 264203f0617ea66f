"""Runs that a remote decides for: keeping level with it, and moving to another host."""
