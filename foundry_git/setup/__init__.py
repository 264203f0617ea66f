"""What `init` writes for a project."""
