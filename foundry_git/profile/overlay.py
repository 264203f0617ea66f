"""Overlays: reading one, the few changes that it may make to steps, and rewriting its pin."""

import re
import tomllib
from collections.abc import Mapping, Sequence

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
        if value is not None and name not in step.overlay_keys():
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


# Checking an overlay, and moving it between generations without disturbing the user's text.


#: Each line and its ending. The last has none.
_Lines = list[tuple[str, str]]


def set_keys(text: str, keys: Mapping[str, object]) -> str:
    """Set top-level keys, or for None remove them. Every other line stays as it is."""
    import tomlkit

    pieces = re.split(r"(\r\n?|\n)", text)
    lines = list(zip(pieces[::2], [*pieces[1::2], ""], strict=True))
    for key in keys:
        _join_statement(lines, key)
    newline = next((ending for _, ending in lines if ending), "\n")
    found = {key: n for key in keys if (n := _line_of(lines, key)) is not None}
    # A new key follows the one before it; the first goes below the file's opening comments.
    position = next(n for n, (line, _) in enumerate(lines) if not line.startswith("#"))
    added: dict[int, str] = {}
    for key, value in keys.items():
        if key in found:
            line, ending = lines[found[key]]
            document = tomlkit.parse(line.replace("\r\n", "\n").replace("\r", "\n"))
            comment = document.body[0][1].trivia.comment
            if value is None:
                lines[found[key]] = (comment, ending if comment else "")
            elif document[key] != value:
                document[key] = value
                lines[found[key]] = (document.as_string(), ending)
            position = found[key] + 1
        elif value is not None:
            entry = tomlkit.dumps({key: value}).rstrip("\n")
            added[position] = added.get(position, "") + entry + newline
    edited = "".join(added.get(n, "") + line + ending for n, (line, ending) in enumerate(lines))
    return edited + (newline + added[len(lines)] if len(lines) in added else "")


def _line_of(lines: _Lines, key: str) -> int | None:
    """Find the line that sets a top-level key. One inside a long string may look the same."""
    if key not in (_parsed(lines) or {}):
        return None
    alike = (
        n for n, (line, _) in enumerate(lines) if re.match(rf"""\s*["']?{key}["']?\s*=""", line)
    )
    return next((n for n in alike if _parsed(lines[:n]) is not None), None)


def _join_statement(lines: _Lines, key: str) -> None:
    """Make one item of the lines that set a top-level key, if its value takes several."""
    if (start := _line_of(lines, key)) is not None:
        end = next(n for n in range(start, len(lines)) if _parsed(lines[start : n + 1]))
        lines[start : end + 1] = [
            ("".join(map("".join, lines[start:end])) + lines[end][0], lines[end][1])
        ]


def _parsed(lines: _Lines) -> dict[str, object] | None:
    try:
        return tomllib.loads(re.sub(r"\r\n?", "\n", "".join(map("".join, lines))))
    except tomllib.TOMLDecodeError:
        return None
