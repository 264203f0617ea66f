"""Which values are secret, and keeping them out of logs, outputs and candidates."""
