"""What a person does to a run: start, decide, amend, fork, cancel."""
