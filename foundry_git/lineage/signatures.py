"""SSH signatures over a request's digest, made and checked by `ssh-keygen -Y`."""

import base64
import binascii
import hashlib
import os
import re
import subprocess
import tempfile
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from foundry_git.base import limits
from foundry_git.base.errors import ConfigInvalid, Hint, Usage
from foundry_git.base.ids import Digest, Oid
from foundry_git.base.text import decode
from foundry_git.git.command import check_not_killed, said
from foundry_git.git.repo import Repo
from foundry_git.plan.head import Approval
from foundry_git.plan.kinds.checkpoint import Checkpoint
from foundry_git.plan.plan import SIGNERS_PATH

#: Our own namespace, so that no signed commit or file can pass for an approval.
NAMESPACE = "git-foundry-approval"
KEY_COMMAND = "git config foundry.signingKey ~/.ssh/id_ed25519.pub"
#: Git's own comes second: it may be a GPG key, which its owner's commits need.
_KEY_SETTINGS = ("foundry.signingKey", "user.signingkey")
_WILDCARD = re.compile(r"[*?]")
_LINE = re.compile(
    r'\s*+(?!#)(?P<names>"[^"]*+"|\S++)(?P<options>.*?)\s(?P<key>AAAA[A-Za-z0-9+/]++=*)'
)
#: What `ssh-keygen` says of a key that is listed with a limit, and what that means.
_LIMITS = {
    b"signature namespace": f"its line there has `namespaces` without {NAMESPACE}",
    b"has expired": "its `valid-before` had passed",
    b"not yet valid": "its `valid-after` had not come",
    b"no valid principals": "its certificate has expired, or is not for a listed name",
}


class ProgramMissing(Usage):
    """A fault of this machine, and so never a verdict on a signature."""


class Signer(NamedTuple):
    name: str  # the principal
    key: str
    #: Every principal and key that is this same person's.
    marks: frozenset[str]

    @property
    def may_be_anyone(self) -> bool:
        """Whether a wildcard lets one of these keys sign under other people's names."""
        return any(map(_WILDCARD.search, self.marks))

    def is_same_person(self, other: "Signer") -> bool:
        return not self.marks.isdisjoint(other.marks)


def sign(repo: Repo, request: Digest) -> str:
    """Sign with the configured key: a file, or a key held by an agent."""
    hint = Hint("name your SSH key", KEY_COMMAND)
    keys = ((name, value) for name in _KEY_SETTINGS if (value := repo.config(name)))
    setting, key = next(keys, ("", ""))
    if not key:
        raise Usage("--sign needs an SSH key, and foundry.signingKey is not set", hint)
    with tempfile.TemporaryDirectory() as folder:
        path = repo.git.cwd / os.path.expanduser(key)
        if key.startswith("key::") or (key.startswith("ssh-") and " " in key):
            path = Path(folder, "key.pub")
            path.write_text(key.removeprefix("key::") + "\n")
        elif not path.is_file():
            raise Usage(f"{setting} is {key!r}, which is not an SSH key file", hint)
        # Through a file, as Git does it: stand-ins for ssh-keygen expect that.
        message = Path(folder, "request")
        message.write_text(request)
        program = repo.config("gpg.ssh.program") or "ssh-keygen"
        done = _run([program, "-Y", "sign", "-n", NAMESPACE, "-f", str(path), str(message)], None)
        if done.returncode:
            raise Usage(f"signing with {setting} failed: {said(done.stderr)}", hint)
        return Path(folder, "request.sig").read_text()


def read_signers(repo: Repo, commit: Oid | None) -> str | None:
    data = repo.read_file(commit, SIGNERS_PATH, limits.CONFIG_BYTES) if commit else None
    return None if data is None else decode(data, SIGNERS_PATH, ConfigInvalid)


def people_in(listed: str) -> list[frozenset[str]] | None:
    """List each person's names and keys. None if an authority or a wildcard leaves that open."""
    lines_with = _lines_with(listed)
    if "cert-authority" in listed.lower() or any(map(_WILDCARD.search, lines_with)):
        return None
    return [_linked(lines_with, {mark}) for mark in [*lines_with] if mark in lines_with]


def identify(
    repo: Repo,
    signature: str,
    request: Digest,
    trusted: Oid | None,
    *,
    among: Sequence[str] = (),
    at: datetime | None = None,
) -> Signer | None:
    """Find who, of the signers at commit `trusted`, signed exactly this request.

    With `among`, only those principals are tried. The key must be valid `at` that time, or now.
    """
    found = _check(repo, signature, request, trusted, among, at)
    return found if isinstance(found, Signer) else None


def limit_on_key(
    repo: Repo, signature: str, request: Digest, trusted: Oid | None, *, at: datetime | None = None
) -> str | None:
    """Say why a key that is listed may not make this signature, if that is the case."""
    found = _check(repo, signature, request, trusted, (), at)
    return None if isinstance(found, Signer) else found


def _check(
    repo: Repo,
    signature: str,
    request: Digest,
    trusted: Oid | None,
    among: Sequence[str],
    at: datetime | None,
) -> Signer | str | None:
    if (listed := read_signers(repo, trusted)) is None:
        return None
    with tempfile.TemporaryDirectory() as folder:
        signers, signed = Path(folder, "signers"), Path(folder, "signature")
        signers.write_bytes(listed.encode() + b"\n")
        signed.write_bytes(signature.encode())
        options = ["-f", str(signers), "-s", str(signed)]
        options += [f"-Overify-time={at.astimezone(UTC):%Y%m%d%H%M%S}"] if at else []

        def keygen(*words: str) -> subprocess.CompletedProcess[bytes]:
            # A date in the file must mean the same to a laptop, the server and CI.
            return _run(["ssh-keygen", "-Y", *words, *options], request.encode(), TZ="UTC")

        done = keygen("find-principals")
        # These are only from the first line with that key, so any of `among` may be right too.
        names = [] if done.returncode else os.fsdecode(done.stdout).splitlines()
        likely_first = sorted(among, key=lambda name: name not in names) or names
        for name in likely_first if names else ():
            # Only the exit status counts: it prints "Good signature" for unknown keys too.
            verify = ("verify", "-n", NAMESPACE, "-I", name)
            if (done := keygen(*verify)).returncode:
                continue
            revoked = _revocation_file(repo)
            if revoked and keygen(*verify, "-r", revoked).returncode:
                return f"{revoked} (gpg.ssh.revocationFile) revokes it, or is not a list of keys"
            key = os.fsdecode(done.stdout).strip().rpartition(" ")[2]  # its fingerprint
            marks = {key, *map(str.casefold, (name, *names))}
            return Signer(name, key, _linked(_lines_with(listed), marks))
    return next((why for words, why in _LIMITS.items() if words in done.stderr), None)


def _revocation_file(repo: Repo) -> str | None:
    """Return Git's list of revoked keys. As in Git, one that is missing revokes nothing."""
    setting = repo.git.ask("config", "--type=path", "--get", "gpg.ssh.revocationFile") or b""
    if not (name := os.fsdecode(setting).removesuffix("\n")):
        return None
    path = repo.git.cwd / name
    if not path.exists():
        repo.warn(f"gpg.ssh.revocationFile is {path}, which does not exist")
    return str(path) if path.exists() and path.stat().st_size else None


def _lines_with(listed: str) -> dict[str, list[set[str]]]:
    """Map each name and key to the lines that it is on, each as a set of names and keys."""
    lines_with: dict[str, list[set[str]]] = {}
    for line in map(_marks_in, listed.split("\n")):
        for mark in line:
            lines_with.setdefault(mark, []).append(line)
    return lines_with


def _linked(lines_with: dict[str, list[set[str]]], marks: set[str]) -> frozenset[str]:
    """Return `marks` with all that the lines tie to them, and take those out of the table."""
    todo = [*marks]
    while todo:
        for line in lines_with.pop(todo.pop(), ()):
            todo += line - marks
            marks |= line
            line.clear()
    return frozenset(marks)


def _marks_in(line: str) -> set[str]:
    """Return a line's principals and its key's fingerprint; nothing for an authority's line."""
    found = _LINE.match(line)
    if not found or "cert-authority" in found["options"].lower():
        return set()
    names = found["names"].strip('"').casefold().split(",")
    marks = {name for name in names if name and not name.startswith("!")}
    with suppress(binascii.Error):
        digest = hashlib.sha256(base64.b64decode(found["key"])).digest()
        marks.add("SHA256:" + base64.b64encode(digest).decode().rstrip("="))
    return marks


def _run(command: list[str], stdin: bytes | None, **env: str) -> subprocess.CompletedProcess[bytes]:
    try:
        done = subprocess.run(command, input=stdin, capture_output=True, env=os.environ | env)
    except FileNotFoundError:
        message = f"signed approvals need {command[0]}, which is not on the PATH"
        raise ProgramMissing(message, "install OpenSSH 8.7 or later") from None
    check_not_killed(command[0], done.returncode)
    if done.returncode and b"No user exists for uid" in done.stderr:  # as in some containers
        message = f"{command[0]} cannot start: {said(done.stderr)}"
        raise ProgramMissing(message, "run as a user who is in /etc/passwd")
    return done


def counted(
    repo: Repo,
    step: Checkpoint,
    request: Digest,
    signatures: Iterable[str],
    trusted: Oid | None,
    at: datetime | None = None,
) -> dict[str, Signer]:
    """Map each signature that counts to its signer, as listed at commit `trusted`.

    A person's second signature does not count.
    """
    found: dict[str, Signer] = {}
    for signature in signatures:
        who = identify(repo, signature, request, trusted, among=step.signers, at=at)
        if who is None or (who.may_be_anyone and step.approvals > 1):
            continue
        if not any(map(who.is_same_person, found.values())):
            found[signature] = who
    return found


def signers_of(
    repo: Repo,
    step: Checkpoint,
    approval: Approval,
    trusted: Oid | None,
    at: datetime | None = None,
) -> list[str]:
    """Work out who signed from the signatures. The names in a journal are never believed."""
    people = counted(repo, step, approval.request.digest, signatures_in(approval), trusted, at)
    return [who.name for who in people.values()]


def signatures_in(approval: Approval) -> list[str]:
    return [one.signature for one in approval.signatures] or [*filter(None, [approval.signature])]
