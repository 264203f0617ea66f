"""Programs written against a release keep working: its interface only grows.

`interface.txt` has one line for each promise. Add to it; never change or remove a line.
"""

import inspect
import json
from pathlib import Path

import click
import pytest

import foundry_git
from foundry_git.model.errors import error_types
from tests.cli.manual import contexts
from tests.release.freeze import FIXTURES, thaw

PINNED = (Path(__file__).parent / "interface.txt").read_text().splitlines()

# In order, on the first frozen store. Together they reach every command that prints JSON.
CALLS = """
status finished | status waiting | status in-doubt | list | events finished | plan finished
logs finished | review waiting | report finished | gate waiting | verify main | attest finished
fsck | doctor | rebuild | prune --dry-run | schema | completion bash
hooks install | hooks uninstall | init --ci github | share shared | fetch shared | fetch
artifact history build | artifact get report | artifact publish new app.txt --expect none
overlay save new ../new.toml --expect none | overlay show extra | overlay history extra
overlay pin ../new.toml | overlay upgrade ../new.toml
resolve in-doubt release --done | resume --all --waiting-ok | rebase waiting
reject waiting --request OPEN -m No | approve shared --request OPEN | cancel waiting
seal Story --id new --overlay ../new.toml | run Story --id new --overlay ../new.toml
resume new | reject new --request OPEN -m No | resume new | review new | demo --dir ../demo
status nothing
land --dry-run shared | land shared | checkout new | amend new -m Title
fork new --id f --repeat-effects | reject f --request OPEN -m No | verify main
create Story --id own | lease acquire own | status own | lease renew own --token 1
effect reserve own key --token 1 | effect complete own key --token 1 --result-file app.txt
record own x.note --token 1 | ref update own refs/tags/v1 HEAD --expect none --token 1
lease release own --token 1 | lease acquire own | finish own --token 2
inbox | outputs finished | once key --local -- true | archive finished | status finished
forget own --yes
"""
# What lies below these is the user's data, or has a format of its own.
OPAQUE = {"data", "env", "custom", "predicate", "subject", "properties", "$defs", "definitions"}


def check(kind, found):
    pinned = {line for line in PINNED if line.startswith(f"{kind} ")}
    found = {f"{kind} {line}" for line in found}
    # What is no longer required may still be given.
    loosened = {line for line in pinned - found if line.removesuffix(" required") in found}
    pinned -= loosened
    assert not pinned - found, "released, and now gone:\n" + "\n".join(sorted(pinned - found))
    assert not found - pinned, "new; if meant, pin it:\n" + "\n".join(sorted(found - pinned))


def python_surface():
    for name in foundry_git.__all__:
        kind = getattr(foundry_git, name)
        yield name
        fields = getattr(kind, "__match_args__", ())
        yield from (f"{name}.{field}" for field in fields)
        for attribute, value in vars(kind).items():
            if attribute.startswith("_") or attribute in fields:
                continue
            yield f"{name}.{attribute}"
            if inspect.isroutine(value):
                parameters = inspect.signature(getattr(kind, attribute)).parameters.values()
                for place, one in enumerate(p for p in parameters if p.name != "self"):
                    where = "keyword" if one.kind is one.KEYWORD_ONLY else f"position {place}"
                    bare = one.replace(annotation=one.empty)
                    yield f"{name}.{attribute}({bare}) {where}"


def command_surface():
    for context in contexts():
        path = context.command_path.removeprefix("git foundry").strip() or "."
        yield path
        arguments = [p for p in context.command.params if isinstance(p, click.Argument)]
        for place, one in enumerate(arguments):
            yield f"{path} argument {place}" + " required" * one.required
        for one in context.command.params:
            if isinstance(one, click.Option):
                shape = " VALUE" * (not one.is_flag) + "..." * one.multiple
                shape += " required" * one.required
                yield from (f"{path} {name}{shape}" for name in one.opts)
            for choice in getattr(one.type, "choices", ()):
                yield f"{path} {one.opts[0]} takes {choice}"


def keys_of(value, path):
    if isinstance(value, list):
        for item in value:
            yield from keys_of(item, f"{path}[]")
    elif isinstance(value, dict):
        for key, item in value.items():
            yield f"{path}.{key}"
            if key not in OPAQUE:
                yield from keys_of(item, f"{path}.{key}")


def json_surface(project):
    (project.path.parent / "new.toml").write_text('[steps.implement]\ntimeout = "5m"\n')
    run_fields = set(project.json("list")[0])
    for call in CALLS.strip().replace("\n", " | ").split(" | "):
        words = call.split()
        if "OPEN" in words:
            words[words.index("OPEN")] = project.json("status", words[1])["request"]["digest"]
        grouped = words[0] in ("artifact", "effect", "hooks", "lease", "overlay", "ref")
        name = " ".join(words[: 1 + grouped])
        at = words.index("--") if "--" in words else len(words)
        printed = project.foundry(*words[:at], "--json", *words[at:], status=None).stdout
        value = json.loads(printed.splitlines()[0] if name == "events" else printed)
        if isinstance(value, list):
            name, value = f"{name} []", value[0]
        assert ("error" in value) == (call == "status nothing"), (call, value)
        if value.keys() >= run_fields:  # pinned once, not for each command that prints a run
            yield f"{name} is a run"
            yield from keys_of({key: value.pop(key) for key in run_fields}, "a run ")
        if name != "schema":
            yield from keys_of(value, "any failure " if "error" in value else f"{name} ")


def test_the_python_api_only_grows():
    check("python", python_surface())


def test_commands_and_flags_only_grow():
    check("command", command_surface())


def test_error_codes_keep_their_exit_status():
    check("error", (f"{code} {kind.exit_status}" for code, kind in error_types().items()))


@pytest.mark.slow
def test_json_keys_only_grow(tmp_path, monkeypatch):
    monkeypatch.setenv("RELEASES", str(tmp_path / "releases"))
    check("json", json_surface(thaw(FIXTURES / "format-1-schema-1", tmp_path)))
