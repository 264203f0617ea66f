"""Object ids, digests and names, with the checks that make them safe in a ref, path or command."""

import re
from typing import Annotated, NewType

from blake3 import blake3
from msgspec import Meta

from foundry_git.base import limits
from foundry_git.base.errors import Usage

OID_PATTERN = r"^(?:[0-9a-f]{40}|[0-9a-f]{64})\Z"
DIGEST_PATTERN = r"^blake3:[0-9a-f]{64}\Z"
NAME_PATTERN = rf"^(?!.*\.\.)(?!.*\.(?:lock)?\Z)[a-z0-9][a-z0-9._-]{{0,{limits.NAME_CHARS - 1}}}\Z"
# Spelled as ranges: what `isprintable` accepts changes from one Python to the next.
_PLAIN = r"[^\x00-\x1f\x7f-\x9f\ud800-\udfff]"
KEY_PATTERN = rf"^{_PLAIN}{{1,{limits.KEY_CHARS}}}\Z"
NAME_RULE = (
    f"use up to {limits.NAME_CHARS} lower-case letters, digits, '.', '_' and '-'; start with a "
    "letter or digit; avoid '..' and a final '.' or '.lock'"
)
#: The rules of `git check-ref-format`. Plans are checked with no process, and without libgit2.
_NOT_IN_A_REF = re.compile(r"[\x00-\x20\x7f~^:?*\[\\]|\.\.|@\{|/[/.]|\.lock(?:/|\Z)|[/.]\Z")

Oid = NewType("Oid", Annotated[str, Meta(pattern=OID_PATTERN)])
Digest = NewType("Digest", Annotated[str, Meta(pattern=DIGEST_PATTERN)])
Name = Annotated[str, Meta(pattern=NAME_PATTERN)]
Key = Annotated[str, Meta(pattern=KEY_PATTERN)]
Title = Annotated[str, Meta(pattern=rf"^{_PLAIN}{{0,200}}\Z")]  # becomes a commit's subject
Nonce = Annotated[str, Meta(pattern=r"^[0-9a-f]{32}\Z")]


def digest_of(data: bytes) -> Digest:
    return Digest("blake3:" + blake3(data).hexdigest())


def short(value: str | None) -> str:
    """Shorten an oid or digest, for people to read."""
    return value.removeprefix("blake3:")[:12] if value else "none"


def is_name(text: str) -> bool:
    return re.match(NAME_PATTERN, text) is not None


def is_ref_name(text: str) -> bool:
    """Tell whether Git would accept this full name of a ref."""
    return not _NOT_IN_A_REF.search(text)


def check_name(what: str, text: str) -> str:
    if not (isinstance(text, str) and is_name(text)):
        raise Usage(f"{str(text)[:120]!r} is not a valid {what}", NAME_RULE)
    return text


def parse_digest(what: str, text: str) -> Digest:
    text = str(text)  # a Python caller may have passed the revision for its digest
    digest = "blake3:" + text.strip().lower().removeprefix("blake3:")
    if not re.match(DIGEST_PATTERN, digest):
        raise Usage(f"{what} {text[:120]!r} is not a digest", "give blake3: and all 64 hex digits")
    return Digest(digest)


def abbreviates(text: str, digest: Digest) -> bool:
    """Tell whether `text`, 8 or more leading hex digits, names `digest`."""
    digits = text.strip().lower().removeprefix("blake3:")
    if not re.fullmatch(r"[0-9a-f]{8,64}", digits):
        raise Usage(f"{text[:120]!r} is not a digest", "give 8 or more of its leading hex digits")
    return digest.startswith("blake3:" + digits)
