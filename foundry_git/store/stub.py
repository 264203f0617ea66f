"""What an archived run leaves at its journal's ref, for the release that knows of no archive.

That release reads it as a journal in too new a format, and stops. It is the same commit for every
run, so a listing of refs is enough to pass over it.
"""

from functools import cache

from foundry_git.git.formats import Formats
from foundry_git.git.objects import Objects
from foundry_git.git.repo import FOUNDRY_IDENTITY
from foundry_git.model.ids import Oid

_MESSAGE = "This run is archived\n\nFoundry-Format: 2\n"
_STAMP = f"{FOUNDRY_IDENTITY} 0 +0000"


@cache
def stub_oid(formats: Formats) -> Oid:
    tree = formats.oid_of("tree", b"")
    text = f"tree {tree}\nauthor {_STAMP}\ncommitter {_STAMP}\n\n{_MESSAGE}"
    return formats.oid_of("commit", text.encode())


def write_stub(objects: Objects) -> Oid:
    tree = objects.write_tree({})
    return objects.write_commit_as(tree, (), _MESSAGE, author=_STAMP, committer=_STAMP)
