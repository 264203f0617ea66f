"""The kinds of step. Each is defined by a module here, and run by its twin in `engine/steps/`."""

from importlib import import_module

from foundry_git.plan.step import Step

_NAMES = ("work", "test", "checkpoint", "land", "publish", "effect")

KINDS: dict[str, type[Step]] = {
    name: getattr(import_module(f"{__name__}.{name}"), name.capitalize()) for name in _NAMES
}
