"""The commands, a module for each job. Each parses, calls one operation, and shows the result."""
