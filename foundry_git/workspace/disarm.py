"""Making the repositories inside a private workspace safe for the controller's Git to enter.

`git add` and `git status` run Git in each submodule, with that one's config. A step can write it,
and a filter or hook named there would run outside the sandbox.
"""

import os
import re
from contextlib import suppress
from pathlib import Path

from foundry_git.base import files
from foundry_git.base.errors import StepFailed, StoreIo
from foundry_git.git import settings
from foundry_git.git.command import Git
from foundry_git.workspace.private_repository import NO_PUSH

#: For a `Git` in a submodule: if that is no repository, Git must not look in the folders above.
EXACTLY_HERE = ("--git-dir=.git", "--work-tree=.")
_GITLINK = re.compile(rb"\x00160000 \w+ \d\t([^\0]+)")
_HARMLESS = re.compile(
    r"core\.(repositoryformatversion|filemode|ignorecase|symlinks|precomposeunicode)"
    r"|remote\..*\.(url|fetch)|branch\..*\.(remote|merge)|submodule\..*\.(active|url)"
    r"|extensions\.(objectformat|refstorage)"
)


def gitlinks(git: Git) -> list[str]:
    listed = b"\0" + git.output("ls-files", "-z", "--stage")
    return [os.fsdecode(path) for path in _GITLINK.findall(listed)]


def submodules(git: Git, top: Path, *, with_credentials: bool) -> None:
    """Disarm each submodule that the index of `git` has, and theirs. All are below `top`."""
    for path in gitlinks(git):
        folder = git.cwd / path
        if os.path.realpath(folder) != str(folder):
            if git.cwd != top:  # this index is the step's own
                raise StepFailed(f"it put a link in the place of the submodule {path}")
        elif repository(folder, top, with_credentials=with_credentials):
            inner = Git(folder, EXACTLY_HERE).with_config("core.fsmonitor=false")
            if not inner.attempt("ls-files", "--", ".git").returncode:  # else none can read it
                submodules(inner, top, with_credentials=with_credentials)


def repository(folder: Path, top: Path, *, with_credentials: bool) -> bool:
    """Leave only harmless settings in the repository at `folder`. False if there is none."""
    link = folder / ".git"
    if not os.path.lexists(link):
        return False
    files.open_up(folder)
    own = _follow(link) if files.is_regular(link) else link
    if own.is_symlink() or not (os.path.isdir(own) and own.is_relative_to(top)) or own == folder:
        link.unlink()
        return False
    own.chmod(0o700)
    config, kept = own / "config", []
    if files.is_regular(config):
        with suppress(StoreIo):
            found = settings.read(Git(Path("/")), "--no-includes", "-f", str(config))
            kept = [one for one in found if _is_harmless(one)]
    for path in (config, own / "commondir"):
        files.remove_tree(path)
    if not files.is_regular(own / "index"):
        files.remove_tree(own / "index")
    kept = kept if with_credentials else settings.without_credentials(kept)
    config.write_bytes(settings.as_file([*kept, *NO_PUSH]))
    return True


def _is_harmless(one: settings.Setting) -> bool:
    names_a_folder = one.key == "extensions.refstorage" and ":" in (one.value or "")
    return bool(_HARMLESS.fullmatch(one.key)) and not names_a_folder


def _follow(link: Path) -> Path:
    """Return the folder that a `.git` file names.

    The file is rewritten so that Git cannot read it as another one.
    """
    said = files.tail_of(link, 8192) if os.access(link, os.R_OK) else b""
    named = os.fsdecode(said).removeprefix("gitdir: ").partition("\0")[0].rstrip("\r\n")
    own = Path(os.path.realpath(link.parent / named))
    plain = b"gitdir: %s/\n" % os.fsencode(os.path.relpath(own, link.parent))
    if said != plain or link.stat().st_size != len(plain):
        link.unlink()  # another one may be the same file
        link.write_bytes(plain)
    return own
