"""Whether the value of a secret is in any object on the remote, reachable or not."""

import base64
import re
from urllib.parse import unquote_to_bytes

from tests.stateful.violation import require

#: The shell of every command has these. An effect lists the first, and another profile the
#: second. Only its name shows that the third is a secret. Each differs from its URL form at
#: both ends, or the masking of a value's ends would hide that form too.
SECRETS = {
    "SHIPPING": 'made+up/"shipping"7f3a+9c1e',
    "ELSEWHERE": 'made+up/"elsewhere"5b8d+2f40',
    "SERVICE_TOKEN": 'made+up/"service"c6e1+a973',
}


class Leaks:
    def __init__(self):
        self._searched = set()

    def check(self, remote):
        """Search the objects that are new there, and return how many they are."""
        listed = remote.git("cat-file", "--batch-all-objects", "--batch-check=%(objectname)")
        new = set(listed.split()) - self._searched
        self._searched |= new
        asked = "".join(f"{oid}\n" for oid in new)
        text = remote.git("cat-file", "--batch", input=asked).encode(errors="surrogateescape")
        for form, reading in _readings(text):
            for name, value in SECRETS.items():
                require(value.encode() not in reading, "secret pushed", f"{name}, {form}")
        return len(new)


def _readings(data):
    """Decode the data in each way. Foundry goes the other way, and encodes the values."""
    yield "plain", data
    yield "in a URL", unquote_to_bytes(data)
    yield "in JSON", re.sub(rb"\\+", b"", data)
    for run in re.findall(rb"[A-Za-z0-9+/]{24,}", re.sub(rb"\n|\\n", b"", data)):
        for start in range(4):
            yield "in base64", base64.b64decode(run[start:] + b"A" * (-(len(run) - start) % 4))
