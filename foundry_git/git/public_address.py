"""A remote's address in a form that can be published."""

import os
import re

from foundry_git.git.repo import Repo


def public_address(repo: Repo, remote: str) -> str | None:
    """As a URL with no user, password or query. None if it has none that is surely so."""
    done = repo.git.attempt("remote", "get-url", "--", remote)
    if done.returncode:
        return None
    url = os.fsdecode(done.stdout).removesuffix("\n")
    # What a remote helper is given need not be an address, and may hold anything.
    url, is_helpers = re.subn(r"^[\w+.-]+::", "", url)
    if found := re.fullmatch(r"(?s)(?!file:)([A-Za-z][\w+.-]*)://(?:[^/?#]*@)?(.*)", url):
        # Another '@' may end a password that was pasted in with a '/' or a '?' in it.
        return None if "@" in found[2] else f"{found[1]}://{re.split('[?#]', found[2])[0]}"
    if is_helpers:
        return None
    if url.startswith("file://"):
        return url
    if found := re.fullmatch(r"(?:[^/]*@)?(\[[^]]+\]|[^/:]+):(.*)", url):
        return f"ssh://{found[1]}/{found[2].lstrip('/')}"
    return (repo.git.cwd / os.path.expanduser(url)).resolve().as_uri()
