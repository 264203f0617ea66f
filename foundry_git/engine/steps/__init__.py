"""A file for each kind of step. `engine/executors.py` lists them."""
