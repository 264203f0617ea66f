"""What a sandboxed step may write, and what it may not read."""

import os
import re
import shlex
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from foundry_git.base import files
from foundry_git.base.errors import SandboxUnavailable
from foundry_git.git import settings
from foundry_git.git.command import Git
from foundry_git.git.repo import Repo
from foundry_git.plan.plan import Plan
from foundry_git.workspace import bubblewrap
from foundry_git.workspace.bubblewrap import Mount
from foundry_git.workspace.pool import cache_dir
from foundry_git.workspace.workspace import Workspace
from foundry_git.workspace.workspaces import Workspaces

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


def mounts_for(run: Workspaces, plan: Plan, workspace: Workspace) -> dict[Path, Mount]:
    """Decide how each path is mounted.

    Of two rules for the very same path, the later one here holds.
    """
    repo, temporary = run.repo, Path(tempfile.mkdtemp(prefix="tmp-", dir=workspace.scratch))
    mounts = dict.fromkeys(_found(_TEMPORARY), Mount("scratch"))
    mounts[Path("/tmp").resolve()] = Mount("write", temporary)
    hidden = _found(_hidden_by_default(run))
    for path in _found(_needed_to_run()):
        if not any(map(path.is_relative_to, hidden)) and path not in mounts:
            mounts |= {path: Mount("read")} if _holding(mounts, path) else {}
    mounts |= dict.fromkeys(hidden, Mount("hide"))
    mounts |= _cleaned_settings(run, workspace, mounts)
    mounts |= _cleaned_npm_settings(workspace, mounts)
    mounts |= dict.fromkeys(_found(_borrowed_objects(repo)), Mount("read"))
    mounts |= dict.fromkeys(_found(map(_made, plan.writable or ())), Mount("write"))
    mounts |= dict.fromkeys(_found(plan.hide or ()), Mount("hide"))
    mounts |= dict.fromkeys(_found(workspace.linked_to), Mount("read"))
    mounts |= dict.fromkeys((workspace.path.parent, workspace.scratch), Mount("write"))
    for path in _found(bubblewrap.unix_sockets()):
        if (holding := _holding(mounts, path)) is None or holding.how == "read":
            mounts[path] = Mount("hide")
    return {
        path: mount
        for path, mount in mounts.items()
        if not mount == Mount("hide") == _holding(mounts, path.parent)
    }


def _hidden_by_default(run: Workspaces) -> Iterator[Path | str]:
    repo, config = run.repo, Path(os.environ.get("XDG_CONFIG_HOME") or "~/.config")
    yield from (repo.common_dir, repo.home, *_checkouts(repo), cache_dir())
    yield "~/.cache/git-foundry"  # workspaces are there where /var/tmp does not serve
    yield from _CREDENTIALS + _BROWSERS
    yield from (config / name for name in _IN_CONFIG_HOME + _BROWSERS_IN_CONFIG_HOME)
    yield from (os.environ.get(name, "") for name in _PLACE_VARIABLES)
    yield from (Path(os.environ.get("CARGO_HOME") or "~/.cargo", name) for name in _IN_CARGO_HOME)
    for name in _MOVING_VARIABLES:
        yield from os.environ.get(name, "").split(os.pathsep)
    commands = [os.environ.get("GIT_SSH_COMMAND", "")]
    for one in run.template.settings:
        if _PLACE_SETTING.fullmatch(one.key) and one.value:
            yield from (one.value, one.value.removesuffix(".pub"))
        elif one.key.startswith("credential.") or one.key == "core.sshcommand":
            commands.append(one.value or "")
    for command in commands:
        with suppress(ValueError):
            named = _PLACE_OPTION.findall("\0".join(shlex.split(command)))
            yield from map(os.path.expandvars, named)


def environment_for(run: Workspaces, env: Mapping[str, str], own: set[str]) -> dict[str, str]:
    """Drop the credentials of Git, forges, clouds and registries, but for the step's `own`."""
    kept = {
        name: value
        for name, value in env.items()
        if name in own or not (name in _PLACE_VARIABLES or _CREDENTIAL_VARIABLE.fullmatch(name))
    }
    given = settings.without_credentials(s for s in run.template.settings if s.scope == "command")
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


def _holding(mounts: dict[Path, Mount], path: Path) -> Mount | None:
    nearest = next((above for above in (path, *path.parents) if above in mounts), None)
    found = mounts[nearest] if nearest else None
    return Mount("scratch") if found and found.source else found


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


def _checkouts(repo: Repo) -> Iterator[Path]:
    yield from filter(None, (repo.checkout, repo.main_checkout))
    for record in repo.common_dir.glob("worktrees/*/gitdir"):
        with suppress(OSError):
            yield (record.parent / os.fsdecode(record.read_bytes()).rstrip("\n")).parent


def _borrowed_objects(repo: Repo) -> Iterator[Path]:
    yield from (repo.common_dir / "objects", repo.common_dir / "lfs" / "objects")
    with suppress(OSError):
        for line in (repo.common_dir / "objects/info/alternates").read_bytes().splitlines():
            if line and not line.startswith(b"#"):
                yield repo.common_dir / "objects" / os.fsdecode(line)


def _cleaned_settings(
    run: Workspaces, workspace: Workspace, mounts: dict[Path, Mount]
) -> dict[Path, Mount]:
    """Mount a copy without credentials over each of Git's config files that holds any."""
    origins = (s.origin for s in run.template.settings if settings.is_credential(s.key, s.value))
    cleaned = {}
    for number, path in enumerate(sorted(set(_found(filter(None, origins))))):
        if (holding := _holding(mounts, path)) is None or holding.how == "read":
            found = settings.read(Git(Path("/")), "--no-includes", "-f", str(path))
            copy = workspace.worktree.admin / f"config-{number}"
            files.write_atomically(copy, settings.as_file(settings.without_credentials(found)))
            cleaned[path] = Mount("read", copy)
    return cleaned


def _cleaned_npm_settings(workspace: Workspace, mounts: dict[Path, Mount]) -> dict[Path, Mount]:
    """Mount a copy of `.npmrc` without credentials.

    Hiding the file would send installs to another registry.
    """
    cleaned = {}
    for path in _found([os.environ.get("NPM_CONFIG_USERCONFIG") or "~/.npmrc"]):
        if (holding := _holding(mounts, path)) is None or holding.how == "read":
            with suppress(PermissionError, IsADirectoryError):
                copy = workspace.worktree.admin / "npmrc"
                files.write_atomically(copy, _NPM_CREDENTIAL.sub(b"", path.read_bytes()))
                cleaned[path] = Mount("read", copy)
    return cleaned
