"""Driving a plan: the loop, a runner for each kind of step, and the process supervisor."""
