"""Running the `git` command, cut off from whichever repository the caller's hook was in."""

import os
import re
import signal
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from subprocess import PIPE
from typing import IO, Any, NamedTuple

from foundry_git.base import failpoints, files
from foundry_git.base.errors import FSCK_HINT, FoundryError, Integrity, RepoFormat, StoreIo
from foundry_git.base.files import CHUNK_BYTES, DISK_HINT

GIT_FLOOR = (2, 39)

# What `git rev-parse --local-env-vars` lists, in any supported Git.
_CONFIG_VARIABLES = {"GIT_CONFIG_COUNT", "GIT_CONFIG_PARAMETERS"}
_OBJECT_VARIABLES = {"GIT_ALTERNATE_OBJECT_DIRECTORIES", "GIT_OBJECT_DIRECTORY"}
_LOCAL_VARIABLES = {
    *_CONFIG_VARIABLES,
    *_OBJECT_VARIABLES,
    "GIT_COMMON_DIR",
    "GIT_CONFIG",
    "GIT_DIR",
    "GIT_GRAFT_FILE",
    "GIT_IMPLICIT_WORK_TREE",
    "GIT_INDEX_FILE",
    "GIT_INTERNAL_SUPER_PREFIX",
    "GIT_NO_REPLACE_OBJECTS",
    "GIT_PREFIX",
    "GIT_REPLACE_REF_BASE",
    "GIT_SHALLOW_FILE",
    "GIT_WORK_TREE",
}
_PATHSPEC_VARIABLES = {f"GIT_{mode}_PATHSPECS" for mode in ("LITERAL", "GLOB", "NOGLOB", "ICASE")}
_ALWAYS = (
    *("-c", "core.fsync=committed,reference,index"),
    *("-c", "core.fsyncMethod=fsync"),  # on macOS, the default leaves data in the drive's cache
    *("-c", "reftable.lockTimeout=5000"),  # one lock covers all refs, so writers queue for it
)
#: `git gc` may remove an empty object folder just before one of these writes to it.
_WRITE_OBJECTS = {"add", "commit-tree", "hash-object", "merge-tree", "write-tree"}
_FOLDER_GONE = b"unable to create temporary file: No such file or directory"
_DAMAGE = re.compile(
    r"is corrupt|object file .* is empty|unable to unpack|inflate:|bad tree object"
)


def outside_environment() -> dict[str, str]:
    """Return this process's environment, less all that ties a child to one repository."""
    dropped = {*_LOCAL_VARIABLES - _CONFIG_VARIABLES, "GIT_QUARANTINE_PATH", failpoints.VARIABLE}
    return {name: value for name, value in os.environ.items() if name not in dropped}


def git_environment() -> dict[str, str]:
    kept = set(_CONFIG_VARIABLES)
    if "GIT_QUARANTINE_PATH" in os.environ:  # in pre-receive, the pushed objects are only there
        kept |= {*_OBJECT_VARIABLES, "GIT_QUARANTINE_PATH"}
    dropped = (_LOCAL_VARIABLES - kept) | _PATHSPEC_VARIABLES | {failpoints.VARIABLE}
    return {name: value for name, value in os.environ.items() if name not in dropped} | {
        "GIT_NO_REPLACE_OBJECTS": "1",
        "GIT_OPTIONAL_LOCKS": "0",
        "LANGUAGE": "en",  # some of Git's messages are matched
    }


class Git(NamedTuple):
    """`git`, bound to a folder."""

    cwd: Path
    options: tuple[str, ...] = ()
    env: Mapping[str, str] = {}
    #: Locks that `git` holds too, so that a successor waits for one that outlives this process.
    pass_fds: tuple[int, ...] = ()
    #: The reftable that its commands write, if there is one.
    tables: Path | None = None

    def argv(self, args: Sequence[str]) -> list[str]:
        return ["git", *_ALWAYS, *self.options, *args]

    def start(self, args: Sequence[str], **options: Any) -> "subprocess.Popen[bytes]":
        """Start a command. `options` are those of `Popen`."""
        env = git_environment() | dict(self.env)
        return subprocess.Popen(self.argv(args), cwd=self.cwd, env=env, **options)

    def with_files(self, *args: str, stdin: IO[bytes], stdout: IO[bytes] | int = PIPE) -> bytes:
        """Run a command whose input, or output too, is too large to hold in memory."""
        with self.start(args, stdin=stdin, stdout=stdout, stderr=PIPE) as process:
            try:
                output, complaint = process.communicate()
            finally:
                process.kill()  # if this process was interrupted
        check_not_killed(f"git {args[0]}", process.returncode)
        if process.returncode:
            raise failure(args[0], complaint)
        return output or b""

    def attempt(self, *args: str, stdin: bytes = b"") -> subprocess.CompletedProcess[bytes]:
        """Run a command whose every failure the caller tells apart. Its death is raised."""
        for _ in range(3):
            done = self._run(args, stdin)
            if not (done.returncode and args[0] in _WRITE_OBJECTS and _FOLDER_GONE in done.stderr):
                break
        return done

    def _run(self, args: Sequence[str], stdin: bytes) -> subprocess.CompletedProcess[bytes]:
        try:
            done = subprocess.run(
                self.argv(args),
                cwd=self.cwd,
                env=git_environment() | dict(self.env),
                input=stdin or None,
                stdin=None if stdin else subprocess.DEVNULL,
                capture_output=True,
                pass_fds=self.pass_fds,
            )
        except FileNotFoundError as cause:
            raise no_git() if cause.filename == "git" else cause from None
        if args[0] in ("update-ref", "pack-refs"):
            self.sync_tables()
        check_not_killed(f"git {args[0]}", done.returncode)
        return done

    def sync_tables(self) -> None:
        """Call this after any other command that may have moved a ref."""
        if self.tables:
            sync_tables(self.tables)

    def ask(self, *args: str, stdin: bytes = b"") -> bytes | None:
        """Run a command that says "no" with exit status 1. Return its output, or None for "no"."""
        done = self.attempt(*args, stdin=stdin)
        if done.returncode not in (0, 1):
            raise failure(args[0], done.stderr)
        return None if done.returncode else done.stdout

    def output(self, *args: str, stdin: bytes = b"") -> bytes:
        done = self.attempt(*args, stdin=stdin)
        if done.returncode:
            raise failure(args[0], done.stderr)
        return done.stdout

    def text(self, *args: str, stdin: bytes = b"") -> str:
        return os.fsdecode(self.output(*args, stdin=stdin)).removesuffix("\n")

    def fields(self, *args: str, stdin: bytes = b"") -> list[str]:
        """Run a command that was given `-z`, and split its output."""
        return os.fsdecode(self.output(*args, stdin=stdin)).split("\0")[:-1]

    def stream(self, *args: str, stdin: bytes = b"") -> Iterator[bytes]:
        """Yield a command's output in chunks. It must read all of `stdin` before it writes."""
        with self.start(args, stdin=PIPE, stdout=PIPE, stderr=PIPE) as process:
            assert process.stdin and process.stdout and process.stderr
            with suppress(BrokenPipeError), process.stdin:  # its exit status then says why
                process.stdin.write(stdin)
            while chunk := process.stdout.read(CHUNK_BYTES):
                yield chunk
            stderr = process.stderr.read()
        check_not_killed(f"git {args[0]}", process.returncode)
        if process.returncode:
            raise failure(args[0], stderr)

    def with_config(self, *settings: str) -> "Git":
        words = (word for setting in settings for word in ("-c", setting))
        return self._replace(options=(*self.options, *words))

    def with_index(self, index: Path) -> "Git":
        return self._replace(env={**self.env, "GIT_INDEX_FILE": str(index)})


def nul_list(items: Sequence[str]) -> bytes:
    return b"".join(os.fsencode(item) + b"\0" for item in items)


def said(stderr: bytes) -> str:
    """Return the last of what Git said, without its advice."""
    lines = [line.strip() for line in stderr.decode(errors="replace").splitlines()]
    return "\n".join([line for line in lines if line and not line.startswith("hint:")][-20:])


def check_not_killed(program: str, status: int) -> None:
    """Raise if a program died of a signal. What it had printed by then is no answer."""
    # A wrapper script reports its child's signal as 128 + N. 129 is also Git's "wrong usage".
    number = status - 128 if 129 < status < 128 + signal.NSIG else -status
    if number > 0:
        raise StoreIo(
            f"{program} was killed by signal {number}",
            "check free memory, then run the command again; nothing recorded is lost",
        )


def failure(command: str, stderr: bytes) -> FoundryError:
    message = f"git {command} failed: {said(stderr) or 'it gave no reason'}"
    if _DAMAGE.search(message):
        return Integrity(message, FSCK_HINT)
    if re.search(r"filter .*failed", message):
        return StoreIo(message, "install or mend that filter's program, then run the command again")
    return StoreIo(message, DISK_HINT)


def no_git() -> RepoFormat:
    return RepoFormat("git is not on the PATH", "install Git {}.{} or later".format(*GIT_FLOOR))


def git_version() -> tuple[int, ...]:
    words = Git(Path("/")).text("version").split()
    return tuple(int(part) for part in re.findall(r"\d+", words[2])[:3])


#: By folder. A table never changes, and its name is never used again.
_synced: dict[Path, set[str]] = {}


def sync_tables(folder: Path) -> None:
    """Finish Git's sync of a reftable.

    Git 2.56 syncs a new table before it writes the table's footer, and does not sync the folder. A
    table that has lost its footer in a power cut makes every ref of the repository unreadable.
    """
    tables = {path.name for path in folder.glob("*.ref")}
    if new := tables - _synced.get(folder, set()):
        for name in new:
            with suppress(FileNotFoundError):  # another `git` has merged it into a later one
                files.sync(folder / name)
        files.sync(folder)
        _synced[folder] = tables
