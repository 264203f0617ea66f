"""What `git commit` does beyond writing a commit: the message's hooks, and the signature."""

import os
import shlex
import subprocess
import tempfile
from collections.abc import Collection
from pathlib import Path

from foundry_git.base.errors import StepFailed, StoreIo
from foundry_git.base.ids import Oid
from foundry_git.git.bounded import run_bounded
from foundry_git.git.command import check_not_killed, said
from foundry_git.git.repo import Repo

_HOOK_TIMEOUT_S = 600.0
#: An agent that asks for a touch or a click cannot be told not to, so it gets only this long.
_UNATTENDED_TIMEOUT_S = 15.0
# gpg-agent would open a window of its own for the passphrase.
_GPG_WITHOUT_PROMPT = '#!/bin/sh\nexec {} --batch --pinentry-mode error "$@"\n'


class NotSigned(StoreIo):
    """The key is missing, locked or was refused."""


def after_message_hooks(repo: Repo, message: str, *, withheld: Collection[str]) -> str:
    """Return the message as `prepare-commit-msg` and `commit-msg` leave it, or raise their refusal.

    The `withheld` variables are empty for them.
    """
    env = dict.fromkeys(withheld, "") | {"GIT_EDITOR": ":"}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "COMMIT_EDITMSG")
        path.write_bytes(message.encode())
        for hook, *more in (("prepare-commit-msg", "message"), ("commit-msg",)):
            args = ["hook", "run", "--ignore-missing", hook, "--", str(path), *more]
            done = _run(repo, args, env, b"", _HOOK_TIMEOUT_S)
            if done.returncode:
                raise StepFailed(f"the {hook} hook refused the commit message: {said(done.stderr)}")
        text = repo.git.output("stripspace", stdin=path.read_bytes()).decode(errors="replace")
    if not text or "\0" in text:
        raise StepFailed("its hooks left no usable commit message")
    return text


def wants_signature(repo: Repo) -> bool:
    return repo.git.ask("config", "--type=bool", "--get", "commit.gpgsign") == b"true\n"


def signed_commit(
    repo: Repo, tree: Oid, parent: Oid, message: str, *, author: str, may_ask: bool
) -> Oid:
    """Sign as `git commit -S` would. Without `may_ask`, a locked key fails at once."""
    env: dict[str, str] = {}
    for role, stamp in (("AUTHOR", author), ("COMMITTER", repo.stamp("COMMITTER"))):
        name, _, rest = stamp.partition("<")
        email, _, when = rest.partition("> ")
        env |= {
            f"GIT_{role}_NAME": name.strip(),
            f"GIT_{role}_EMAIL": email,
            f"GIT_{role}_DATE": f"@{when}",
        }
    args = ["-c", "i18n.commitEncoding=UTF-8", "commit-tree", "-S", "-p", parent, tree]
    with tempfile.TemporaryDirectory(dir=repo.home) as folder:  # /tmp may forbid programs
        gpg = repo.config("gpg.openpgp.program") or repo.config("gpg.program") or "gpg"
        if not may_ask and os.path.basename(gpg) in ("gpg", "gpg2"):
            wrapper = Path(folder, "gpg")
            wrapper.write_text(_GPG_WITHOUT_PROMPT.format(shlex.quote(gpg)))
            wrapper.chmod(0o700)
            args = ["-c", f"gpg.openpgp.program={wrapper}", *args]
        env |= {} if may_ask else {"SSH_ASKPASS_REQUIRE": "never"}
        done = _run(repo, args, env, message.encode(), None if may_ask else _UNATTENDED_TIMEOUT_S)
    if done.returncode:
        raise NotSigned(
            f"commit.gpgsign is set, but the commit could not be signed: {said(done.stderr)}",
            "check user.signingkey; if the key is locked, add it to its agent or use a terminal",
        )
    return Oid(done.stdout.decode().strip())


def _run(
    repo: Repo, args: list[str], env: dict[str, str], stdin: bytes, timeout_s: float | None
) -> subprocess.CompletedProcess[bytes]:
    """Run a command that may call a hook or a key. With a timeout, it has no terminal to ask on."""
    git = repo.git._replace(env=env)
    done = run_bounded(git, args, stdin, timeout_s=timeout_s, unattended=timeout_s is not None)
    check_not_killed("git", done.returncode)
    return done
