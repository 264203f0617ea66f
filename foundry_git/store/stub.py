"""Recognising a stub: the commit that format 2 left at the ref of an archived run.

It is the same commit for every run, so a listing of refs is enough to pass over it. `archive`
removes those that it finds.
"""

from functools import cache

from foundry_git.git.formats import Formats
from foundry_git.git.repo import FOUNDRY_IDENTITY
from foundry_git.model.ids import Oid

_MESSAGE = "This run is archived\n\nFoundry-Format: 2\n"
_STAMP = f"{FOUNDRY_IDENTITY} 0 +0000"


@cache
def stub_oid(formats: Formats) -> Oid:
    tree = formats.oid_of("tree", b"")
    text = f"tree {tree}\nauthor {_STAMP}\ncommitter {_STAMP}\n\n{_MESSAGE}"
    return formats.oid_of("commit", text.encode())
