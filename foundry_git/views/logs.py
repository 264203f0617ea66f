"""A command's output, as plain lines."""

import re

# Colours, and the cursor movements of progress bars.
_STYLING = re.compile(r"\x1b\[[0-9;:?]*[A-Za-z]")


def without_colours(text: str) -> str:
    """Not yet safe to show: other control characters stay."""
    return _STYLING.sub("", text).replace("\r\n", "\n").removesuffix("\r").replace("\r", "\n")
