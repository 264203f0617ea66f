"""The archive's format: reading it, and writing to it here or on a remote."""
