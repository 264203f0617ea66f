"""Overlays: reading one, the few changes that it may make to steps, and rewriting its pin."""

import re
import tomllib
from collections.abc import Mapping, Sequence
from itertools import count

from msgspec.structs import asdict, replace

from foundry_git.base import limits
from foundry_git.base.errors import Hint, LimitExceeded
from foundry_git.base.text import did_you_mean
from foundry_git.plan.keys import Place, sealed_fields
from foundry_git.plan.kinds.test import Test, TestKeys
from foundry_git.plan.plan import CommandStep, Step, check_steps
from foundry_git.profile import file_keys
from foundry_git.profile.toml_file import OVERLAY_RULE, parse, read


def read_overlay(data: bytes, place: Place) -> file_keys.Overlay:
    document = parse(data, place)
    if not document:  # what a failed redirection leaves; the run would differ without a word
        raise place.invalid("the overlay is empty", "write the changes into it, or leave it out")
    overlay = read(file_keys.Overlay, document, place)
    pins = {"baselineRef": overlay.baseline_ref, "baselineDigest": overlay.baseline_digest}
    for key, value in pins.items():
        if overlay.generation == 1 and value is None:
            raise place.invalid(
                f"a generation 1 overlay needs the key {key!r}",
                Hint(
                    "write generation = 2 with no baseline keys, then",
                    "git foundry overlay pin FILE",
                ),
            )
        if overlay.generation == 2 and value is not None:
            raise place.at(key).invalid(
                "only a generation 1 overlay has a baseline", "remove it, or write generation = 1"
            )
    return overlay


def adjust(steps: Sequence[Step], overlay: file_keys.Overlay, place: Place) -> list[Step]:
    by_name = {step.name: step for step in steps}
    for name, change in overlay.steps.items():
        if name not in by_name:
            raise place.of_step(name).invalid(
                "the profile has no such step",
                f"{did_you_mean(name, by_name)}its steps are {', '.join(list(by_name)[:20])}",
            )
        by_name[name] = _change(by_name[name], change, place.of_step(name))
    adjusted = list(by_name.values())
    position = _place_for_tests(steps)
    added = (TestKeys(**asdict(test)).sealed() for test in overlay.tests)
    adjusted[position:position] = [Test(**fields, overlaid=True) for fields in added]
    if len(adjusted) > limits.STEPS:
        raise LimitExceeded(
            f"{place}: with its tests, the plan has more than the limit of {limits.STEPS} steps",
            "join steps into scripts",
        )
    check_steps(adjusted, place)
    return adjusted


def _place_for_tests(steps: Sequence[Step]) -> int:
    """Find where added tests go.

    That is after the tests that follow the last work step, and so before any approval.
    """
    end = max((n for n, step in enumerate(steps, 1) if step.changes_candidate), default=0)
    while end < len(steps) and isinstance(steps[end], Test):
        end += 1
    return max((n for n, step in enumerate(steps[:end], 1) if isinstance(step, Test)), default=end)


def _change(step: Step, change: file_keys.StepChange, place: Place) -> Step:
    for name, value in asdict(change).items():
        is_futile = name == "attempts" and isinstance(step, Test) and not step.repair
        if value is not None and (is_futile or name not in step.overlay_keys):
            if name == "timeout":
                raise place.at(name).invalid(
                    f"a {step.kind} step has no command to time", "remove it"
                )
            raise place.at(name).invalid(
                f"an overlay cannot change this in the {step.kind} step", OVERLAY_RULE
            )
    fields = sealed_fields(change)
    if change.env is not None and isinstance(step, CommandStep):
        fields["env"] = step.env | change.env
    if fields.keys() & {"run", "prompt", "env"}:
        fields["overlaid"] = True
    return replace(step, **fields)


def set_keys(text: str, keys: Mapping[str, object]) -> str:
    """Set top-level keys, or for None remove them. Every other line stays as it is."""
    import tomlkit

    lines = re.findall(r"[^\r\n]*(?:\r\n?|\n|\Z)", text)
    newline = next(iter(re.findall(r"\r\n?|\n", text)), "\n")
    # A new key follows the one before it; the first goes below the file's opening comments.
    at = next(n for n, line in enumerate(lines) if not line.startswith("#"))
    for key, value in keys.items():
        if found := _statement(lines, key):
            old = new = "".join(lines[found])
            ending = old[len(old.rstrip("\r\n")) :]
            document = tomlkit.parse(re.sub(r"\r\n?", "\n", old.removesuffix(ending)))
            if value is None:
                comment = document.body[0][1].trivia.comment
                new = comment and comment + ending
            elif document[key] != value:
                document[key] = value
                new = document.as_string() + ending
            lines[found], at = [new], found.start + 1
        elif value is not None:
            is_open = at and not lines[at - 1].endswith(("\r", "\n"))
            entry = tomlkit.dumps({key: value}).replace("\n", newline)
            lines.insert(at, newline + entry if is_open else entry)
            at += 1
    return "".join(lines)


def _statement(lines: list[str], key: str) -> slice | None:
    """Find the lines that set a top-level key. One inside a long string may look the same."""
    alike = (n for n, line in enumerate(lines) if re.match(rf"""\s*["']?{key}["']?\s*=""", line))
    start = next((n for n in alike if _parsed(lines[:n]) is not None), None)
    if start is None or key not in (_parsed(lines) or {}):
        return None
    return slice(start, next(n for n in count(start + 1) if _parsed(lines[start:n])))


def _parsed(lines: list[str]) -> dict[str, object] | None:
    try:
        return tomllib.loads(re.sub(r"\r\n?", "\n", "".join(lines)))
    except tomllib.TOMLDecodeError:
        return None
