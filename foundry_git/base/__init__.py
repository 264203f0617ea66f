"""Errors, ids, text, files, locks and failpoints."""
