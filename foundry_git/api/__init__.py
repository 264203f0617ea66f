"""The public face, and operations that span layers."""
