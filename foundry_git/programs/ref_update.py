"""Moving a ref on a run's behalf: an effect whose probe is built in."""

from foundry_git.base import codec
from foundry_git.base.errors import CheckoutDirty, RefConflict, RemoteDeclined, Usage
from foundry_git.base.ids import Digest, Oid, digest_of, short
from foundry_git.base.text import encode, printable
from foundry_git.git.refs import FOUNDRY_REFS, RefMoved, check_ref_name
from foundry_git.landing import checkouts
from foundry_git.sharing.session import Session
from foundry_git.store import effects
from foundry_git.store.state import in_doubt


def ref_update_key(ref: str, expected: Oid | None, new: Oid) -> tuple[str, Digest]:
    encode(ref, "the ref's name")
    check_ref_name(ref)
    if f"{ref.lower()}/".startswith(FOUNDRY_REFS):  # file names may ignore case
        raise Usage(f"{ref} is one of Foundry's own refs", "name a ref outside refs/foundry/")
    request = digest_of(codec.encode([ref, expected, new]))
    return f"ref {printable(ref)[:200]} {short(request)}", request


def update_ref(session: Session, ref: str, *, expected: Oid | None, new: Oid) -> None:
    """Compare-and-set a ref under a reservation, unless this run has done so."""
    repo, remote = session.repo, session.remote
    key, request = ref_update_key(ref, expected, new)
    result = codec.encode({"ref": ref, "oid": new}).decode()
    retrying = key in session.head.reserved
    if not remote:
        repo.refs.read(ref)  # a symbolic ref is refused here, before anything is reserved
    if ref.startswith("refs/heads/") and (kind := repo.objects.header(new)[0]) != "commit":
        raise Usage(
            f"a branch cannot point at a {kind}", f"name a commit, such as {new}^{{commit}}"
        )

    def probe() -> effects.Found | bool:
        if not remote:
            checkouts.finish_move(repo, ref, old=expected, new=new)
        tip = remote.fetch(ref) if remote else repo.refs.read(ref)
        held = tip is not None and tip != expected and repo.is_ancestor(new, tip)
        if held and tip and expected and tip != new and repo.is_ancestor(new, expected):
            held = repo.is_ancestor(expected, tip) is False  # going back: old history has it too
        if held is None:
            raise in_doubt(session.head, key, f"; the history of {ref} is missing")
        return effects.Found(result) if held else False

    # Only an earlier try of our own can have done it; anyone else's move is a conflict.
    asked = probe if retrying else None
    if effects.begin(session, key, request, probe=asked, idempotent=True) is not None:
        return
    try:
        if remote is None:
            why = f"update by {session.run_id}"
            checkouts.move_branch(repo, ref, expected=expected, new=new, why=why, retrying=retrying)
        elif (actual := remote.push(ref, expected=expected, new=new, hooks=True)) != new:
            raise RefMoved(ref, expected, actual)
    except (RefConflict, CheckoutDirty, RemoteDeclined) as error:
        if not isinstance(error, CheckoutDirty) or repo.refs.read(ref) != new:
            effects.abandon(session, key, f"the ref was not moved ({error.code})")
        raise
    effects.complete(session, effects.completion(key, result, by="controller"))
