"""Profiles and overlays, resolved into a plan."""
