"""Running a step under bubblewrap: what it may write, and what it may not read."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple

from foundry_git.base import files
from foundry_git.base.errors import SandboxUnavailable
from foundry_git.git import settings
from foundry_git.git.command import Git
from foundry_git.git.repo import Repo
from foundry_git.plan.plan import Plan
from foundry_git.workspace.git_folder import Template, listed_checkout
from foundry_git.workspace.outside_files import checkouts_of
from foundry_git.workspace.pool import cache_dir, key_of
from foundry_git.workspace.workspace import Workspace

_ALWAYS = (
    *("--unshare-user", "--unshare-pid", "--unshare-ipc", "--cap-drop", "ALL"),
    *("--ro-bind", "/", "/", "--dev", "/dev", "--proc", "/proc"),
)
#: A kernel setting, the value with which it forbids a sandbox, and one that allows it.
_SWITCHES = (
    ("kernel.unprivileged_userns_clone", "0", "1"),
    ("user.max_user_namespaces", "0", "15000"),
)
_WITHOUT = 'or use isolation = "private" in the profile, and fork the run'
_TEMPORARY = ("/tmp", "/var/tmp", "/run", "/dev/shm")
_CREDENTIALS = (
    *("~/.ssh", "~/.gnupg", "~/.docker", "~/.netrc", "~/.local/share/keyrings"),
    *("~/.git-credentials", "~/.git-credential-cache", "~/.cache/git/credential", "~/.gcm"),
    *("~/.aws", "~/.kube", "~/.config/gcloud", "~/.azure", "~/.oci", "~/.vault-token"),
    *("~/.terraformrc", "~/.terraform.d/credentials.tfrc.json", "~/.pulumi/credentials.json"),
    *("~/.pypirc", "~/.gem/credentials", "~/.local/share/gem/credentials"),
)
_FILES_WITHOUT_SUFFIX = (
    ".npmrc",
    ".pypirc",
    ".netrc",
    ".terraformrc",
    ".vault-token",
    "credentials",
)
_IN_CARGO_HOME = ("credentials", "credentials.toml")
_IN_CONFIG_HOME = (
    *("git/credentials", "gh", "hub", "glab-cli", "tea", "github-copilot"),
    *("doctl", "pypoetry/auth.toml", "containers/auth.json", "helm/registry"),
)
#: They hold a forge's cookies, and the address of the inbox page with its token.
_BROWSERS = ("~/.mozilla", "~/.cache/mozilla", "~/snap/firefox", "~/snap/chromium", "~/.var/app")
_BROWSERS_IN_CONFIG_HOME = (
    *("mozilla", "chromium", "google-chrome"),
    *("BraveSoftware", "microsoft-edge", "vivaldi"),
)
#: Each names a file or folder to hide.
_PLACE_VARIABLES = (
    *("SSH_AUTH_SOCK", "XDG_RUNTIME_DIR", "GNUPGHOME"),
    *("GH_CONFIG_DIR", "NETRC", "GIT_SSL_KEY"),
)
#: These move a tool's credentials. They stay set, since `writable` may list that place.
_MOVING_VARIABLES = (
    *("AWS_SHARED_CREDENTIALS_FILE", "AWS_CONFIG_FILE", "AWS_WEB_IDENTITY_TOKEN_FILE"),
    *("GOOGLE_APPLICATION_CREDENTIALS", "CLOUDSDK_CONFIG", "AZURE_CONFIG_DIR"),
    *("KUBECONFIG", "DOCKER_CONFIG"),
)
_NPM_CREDENTIAL = re.compile(rb"(?m)^[^=\n]*(_authToken|_auth|_password)[ \t]*=.*")
_PLACE_SETTING = re.compile(r"(user|foundry)\.signingkey|http\.(.*\.)?(cookiefile|sslkey)")
#: Among a command's words, each after a NUL.
_PLACE_OPTION = re.compile(r"\0(?:--file[=\0]|-i\0?|(?:-o)?(?i:IdentityFile)[= ]+)([^\0]+)")
_CREDENTIAL_VARIABLE = re.compile(
    r"(GH|GITHUB|GH_ENTERPRISE|GITHUB_ENTERPRISE|GITLAB|GL|GITEA|FORGEJO|CI_JOB)_TOKEN"
    r"|ACTIONS_\w*TOKEN|CI_(REPOSITORY_URL|\w*_PASSWORD)|(GIT|SSH)_ASKPASS|SSH_AGENT_PID"
    r"|DOCKER_HOST|DBUS_SESSION_BUS_ADDRESS|GIT_CONFIG_(COUNT|PARAMETERS|KEY_\d+|VALUE_\d+)"
    r"|AWS_(ACCESS_KEY_ID|SECRET_ACCESS_KEY|SESSION_TOKEN)|(AZURE|ARM)_CLIENT_SECRET|VAULT_TOKEN"
    r"|CLOUDSDK_AUTH_ACCESS_TOKEN|GOOGLE_CREDENTIALS|GEM_HOST_API_KEY|TWINE_PASSWORD"
    r"|(NPM|NODE_AUTH|UV_PUBLISH|CARGO_REGISTRY)_TOKEN|POETRY_PYPI_TOKEN_\w+"
)


#: A hidden folder is empty and read-only. A scratch one is empty, and lasts for one command.
_How = Literal["read", "write", "hide", "scratch"]


class _Mount(NamedTuple):
    how: _How
    source: Path | None = None  # by default, the same path outside


def command(plan: Plan, workspace: Workspace, *, has_network: bool) -> list[str]:
    """Return the words to put before a command. Of two mounts, the deeper one holds."""
    mounts, cwd = _mounts(plan, workspace), workspace.path
    words, last = [program(), *_ALWAYS, *(() if has_network else ("--unshare-net",))], []
    for path in sorted(mounts, key=lambda path: len(path.parts)):
        how, source = mounts[path]
        if how in ("read", "write"):
            words += ["--bind" if how == "write" else "--ro-bind", str(source or path), str(path)]
        elif path.is_dir():
            words += ["--tmpfs", str(path)]
            if how == "hide":
                last += ["--remount-ro", str(path)]
        else:
            words += ["--ro-bind", os.devnull, str(path)]
    return [*words, *last, "--chdir", str(cwd), "--"]


def _mounts(plan: Plan, workspace: Workspace) -> dict[Path, _Mount]:
    """Decide how each path is mounted. Of two rules for the same path, the later one holds."""
    template, mounts = workspace.worktree.template, dict[Path, _Mount]()

    def mount(paths: Iterable[Path | str], how: _How) -> None:
        mounts.update(dict.fromkeys(_found(paths), _Mount(how)))

    def is_readable(path: Path) -> bool:
        return (holding := _holding(mounts, path)) is None or holding.how == "read"

    def clean(paths: Iterable[Path | str], without_credentials: Callable[[Path], bytes]) -> None:
        for path in filter(is_readable, sorted(set(_found(paths)))):
            with suppress(PermissionError, IsADirectoryError):
                copy = workspace.worktree.admin / f"config-{key_of(path)}"
                files.write_atomically(copy, without_credentials(path))
                mounts[path] = _Mount("read", copy)

    mount(_TEMPORARY, "scratch")
    temporary = Path(tempfile.mkdtemp(prefix="tmp-", dir=workspace.scratch))
    mounts[Path("/tmp").resolve()] = _Mount("write", temporary)
    hidden = _found(_hidden_by_default(template))
    for path in _found(_needed_to_run()):
        if not any(map(path.is_relative_to, hidden)) and path not in mounts:
            mount([path] if _holding(mounts, path) else [], "read")
    mount(hidden, "hide")
    origins = (s.origin for s in template.settings if settings.is_credential(s.key, s.value))
    clean(filter(None, origins), _git_config_without_credentials)
    npmrc = os.environ.get("NPM_CONFIG_USERCONFIG") or "~/.npmrc"
    # Hiding this file would send installs to another registry.
    clean([npmrc], lambda path: _NPM_CREDENTIAL.sub(b"", path.read_bytes()))
    mount(_borrowed_objects(template.repo), "read")
    mount(map(_made, plan.writable or ()), "write")
    mount(plan.hide or (), "hide")
    mount(workspace.linked_to, "read")
    mount((workspace.path.parent, workspace.scratch), "write")
    # A read-only mount does not stop a connection to a socket.
    mount([path for path in _found(_unix_sockets()) if is_readable(path)], "hide")
    return {
        path: one
        for path, one in mounts.items()
        if not one == _Mount("hide") == _holding(mounts, path.parent)
    }


def _git_config_without_credentials(path: Path) -> bytes:
    found = settings.read(Git(Path("/")), "--no-includes", "-f", str(path))
    return settings.as_file(settings.without_credentials(found))


def _unix_sockets() -> set[str]:
    with suppress(OSError):
        rows = os.fsdecode(Path("/proc/net/unix").read_bytes()).split("\n")
        return {"/" + row.partition(" /")[2] for row in rows if " /" in row}
    return set()


def _hidden_by_default(template: Template) -> Iterator[Path | str]:
    repo, config = template.repo, Path(os.environ.get("XDG_CONFIG_HOME") or "~/.config")
    yield from (repo.common_dir, repo.home, *checkouts_of(repo), cache_dir())
    for admin in repo.common_dir.glob("worktrees/*/"):
        with suppress(OSError):
            yield listed_checkout(admin)
    yield "~/.cache/git-foundry"  # workspaces are there where /var/tmp does not serve
    yield from _CREDENTIALS + _BROWSERS
    yield from (config / name for name in _IN_CONFIG_HOME + _BROWSERS_IN_CONFIG_HOME)
    yield from (os.environ.get(name, "") for name in _PLACE_VARIABLES)
    yield from (Path(os.environ.get("CARGO_HOME") or "~/.cargo", name) for name in _IN_CARGO_HOME)
    for name in _MOVING_VARIABLES:
        yield from os.environ.get(name, "").split(os.pathsep)
    commands = [os.environ.get("GIT_SSH_COMMAND", "")]
    for one in template.settings:
        if _PLACE_SETTING.fullmatch(one.key) and one.value:
            yield from (one.value, one.value.removesuffix(".pub"))
        elif one.key.startswith("credential.") or one.key == "core.sshcommand":
            commands.append(one.value or "")
    for command in commands:
        with suppress(ValueError):
            named = _PLACE_OPTION.findall("\0".join(shlex.split(command)))
            yield from map(os.path.expandvars, named)


def environment_for(template: Template, env: Mapping[str, str], own: set[str]) -> dict[str, str]:
    """Drop the credentials of Git, forges, clouds and registries, but for the step's `own`."""
    kept = {
        name: value
        for name, value in env.items()
        if name in own or not (name in _PLACE_VARIABLES or _CREDENTIAL_VARIABLE.fullmatch(name))
    }
    given = settings.without_credentials(s for s in template.settings if s.scope == "command")
    given = [one for one in given if one.key != "core.fsync"]  # the controller's own
    if given and "GIT_CONFIG_COUNT" not in kept:
        kept["GIT_CONFIG_COUNT"] = str(len(given))
        for number, (key, value, *_) in enumerate(given):
            kept[f"GIT_CONFIG_KEY_{number}"] = key
            kept[f"GIT_CONFIG_VALUE_{number}"] = "true" if value is None else value
    return kept if "TMPDIR" in own else kept | {"TMPDIR": "/tmp"}


def _found(names: Iterable[Path | str]) -> list[Path]:
    """Resolve the paths that exist. Nothing can be mounted on a link."""
    paths = (os.path.expanduser(name) for name in names)
    return [Path(path).resolve() for path in paths if os.path.isabs(path) and os.path.exists(path)]


def _holding(mounts: dict[Path, _Mount], path: Path) -> _Mount | None:
    nearest = next((above for above in (path, *path.parents) if above in mounts), None)
    found = mounts[nearest] if nearest else None
    return _Mount("scratch") if found and found.source else found


def _made(name: str) -> Path:
    """Make a missing path as a folder, unless it is named like a file."""
    path = Path(os.path.expanduser(name))
    is_a_file = path.suffix or path.name in _FILES_WITHOUT_SUFFIX
    if not (is_a_file or os.path.lexists(path)):
        try:
            path.mkdir(parents=True, exist_ok=True)
        except OSError as cause:
            raise SandboxUnavailable(
                f"{name}, which the profile lists as writable, cannot be made: {cause.strerror}",
                "make that folder, then resume the run",
            ) from None
    return path


def _needed_to_run() -> Iterator[Path | str]:
    """Yield what stays readable, even if it is in a temporary folder."""
    yield from ("~", "/etc/resolv.conf", "/run/current-system")
    yield os.environ.get("GIT_CONFIG_GLOBAL", "")
    for folder in map(Path, os.get_exec_path()):
        yield from (folder, folder.parent) if folder.name in ("bin", ".bin") else (folder,)


def _borrowed_objects(repo: Repo) -> Iterator[Path]:
    yield from (repo.common_dir / "objects", repo.common_dir / "lfs" / "objects")
    with suppress(OSError):
        for line in (repo.common_dir / "objects/info/alternates").read_bytes().splitlines():
            if line and not line.startswith(b"#"):
                yield repo.common_dir / "objects" / os.fsdecode(line)


@cache
def program() -> str:
    """Return the path of bubblewrap. Raise unless it can make a sandbox here."""
    if sys.platform != "linux":
        raise SandboxUnavailable("a sandbox needs Linux", f"resume the run on Linux, {_WITHOUT}")
    if not (found := shutil.which("bwrap")):
        raise SandboxUnavailable(
            "a sandbox needs bubblewrap, and bwrap is not on the PATH",
            f"install it, as with `apt install bubblewrap`, {_WITHOUT}",
        )
    trial = [found, *_ALWAYS, "--unshare-net", "/bin/sh", "-c", ""]
    try:
        done = subprocess.run(trial, stdin=subprocess.DEVNULL, capture_output=True, timeout=60)
    except (OSError, subprocess.TimeoutExpired) as cause:
        raise unavailable(str(cause), _mend()) from None
    if done.returncode:
        raise unavailable(done.stderr.decode(errors="replace"), _mend())
    return os.path.abspath(found)


def unavailable(said: str, mend: str) -> SandboxUnavailable:
    reason = (said.strip().splitlines() or ["it gave no reason"])[-1]
    return SandboxUnavailable(f"bubblewrap cannot make a sandbox here: {reason}", mend)


def _mend() -> str:
    for name, forbidding, allowing in _SWITCHES:
        if _kernel_setting(name) == forbidding:
            return f"allow user namespaces with `sudo sysctl -w {name}={allowing}`, {_WITHOUT}"
    if _kernel_setting(name := "kernel.apparmor_restrict_unprivileged_userns") == "1":
        return (
            "AppArmor restricts user namespaces: give bwrap a profile that allows them, or on a "
            f"throwaway machine run `sudo sysctl -w {name}=0`"
        )
    return f"allow user namespaces and mounts, which a container usually forbids, {_WITHOUT}"


def _kernel_setting(name: str) -> str | None:
    with suppress(OSError):
        return Path("/proc/sys", *name.split(".")).read_text().strip()
    return None
