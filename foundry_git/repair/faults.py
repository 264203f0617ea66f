"""The error to show for any exception that reaches the command line or the page."""

import os

from foundry_git.base.errors import FoundryError
from foundry_git.base.files import disk_error


def as_foundry_error(raised: BaseException) -> FoundryError:
    if isinstance(raised, FoundryError):
        return raised
    if isinstance(raised, OSError):
        return disk_error(raised)
    import traceback

    if os.environ.get("GIT_FOUNDRY_DEBUG"):
        traceback.print_exception(raised)
    place = traceback.extract_tb(raised.__traceback__)[-1]
    return FoundryError(
        f"a bug in Foundry: {raised!r} at {os.path.basename(place.filename)}:{place.lineno}",
        "what was recorded is kept; please report this, with GIT_FOUNDRY_DEBUG=1 and "
        "git foundry doctor --bundle evidence.tar.gz",
    )
