"""Checking the arguments that a Python program gives to `Store`."""

import inspect
import os
from collections.abc import Callable, Sequence
from functools import wraps
from pathlib import Path
from types import FunctionType
from typing import ParamSpec, TypeVar, get_args

from foundry_git.base.errors import FoundryError, Usage
from foundry_git.base.files import disk_errors
from foundry_git.sharing.team import drop_remote_flags

P = ParamSpec("P")
T = TypeVar("T")

# These are content, with rules of their own. Any other string names something.
_CONTENT = ("story", "message", "plan", "result")


def _check_name(argument: str, value: object) -> None:
    """Refuse what a command line could not hold, since neither Git nor a file name can."""
    for one in value if isinstance(value, list | tuple) else (value,):
        if isinstance(one, str | Path):
            try:
                is_valid = b"\0" not in os.fsencode(one)
            except UnicodeEncodeError:
                is_valid = False
            if not is_valid:
                raise Usage(
                    f"{argument} cannot be {str(one)[:200]!a}",
                    "give valid Unicode text with no NUL character",
                )


def checked(method: Callable[P, T]) -> Callable[P, T]:
    """Wrap a method of `Store`, so that a bad name or a disk's error raises a `FoundryError`."""
    positional = method.__code__.co_varnames[: method.__code__.co_argcount]
    signature = _spelled_out(inspect.signature(method))

    @wraps(method)
    def call(*args: P.args, **keys: P.kwargs) -> T:
        signature.bind(*args, **keys)  # raises TypeError for an unknown keyword
        for argument, value in (*zip(positional, args, strict=False), *keys.items()):
            if argument not in _CONTENT:
                _check_name(argument, value)
        try:
            with disk_errors():
                return method(*args, **keys)
        except FoundryError as error:
            if repo := getattr(args[0], "_repo", None):  # `Store.open` has none yet
                drop_remote_flags(repo, error)
            raise

    call.__signature__ = signature  # type: ignore[attr-defined]
    return call


def with_checked_methods(kind: type[T]) -> type[T]:
    for name, method in list(vars(kind).items()):
        if isinstance(method, FunctionType) and not name.startswith("_"):
            setattr(kind, name, checked(method))
    return kind


def _spelled_out(signature: inspect.Signature) -> inspect.Signature:
    """Put the keys of `**options: Unpack[...]` in its place, as keyword parameters."""
    *own, last = signature.parameters.values()
    if last.kind is not last.VAR_KEYWORD:
        return signature
    keys = get_args(last.annotation)[0].__annotations__.items()
    more = (inspect.Parameter(k, last.KEYWORD_ONLY, default=..., annotation=t) for k, t in keys)
    return signature.replace(parameters=[*own, *more])


def names(given: Sequence[str]) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(given)
