"""Fill a repository with copies of one finished run, each with its own id and candidate.

Running 10,000 stories would take hours. These are valid journals, written as one pack.
"""

import hashlib
import struct
import sys
import zlib

from foundry_git.git.objects import Objects
from foundry_git.git.repo import Repo
from foundry_git.plan.fold import FOLD
from foundry_git.store.journal import local_journal, write_batch

template, count = sys.argv[1], int(sys.argv[2])
KINDS = {"commit": 1, "tree": 2, "blob": 3}


class Pack(Objects):
    def __init__(self, formats):
        self.formats, self.packed = formats, {}

    def exists(self, oid):
        return True

    def _write(self, kind, data):
        size, header = len(data) >> 4, [KINDS[kind] << 4 | len(data) & 15]
        while size:
            header[-1] |= 128
            header.append(size & 127)
            size >>= 7
        oid = self.formats.oid_of(kind, data)
        self.packed[oid] = bytes(header) + zlib.compress(data, 1)
        return oid

    def __bytes__(self):
        data = b"".join([b"PACK", struct.pack(">II", 2, len(self.packed)), *self.packed.values()])
        return data + hashlib.new(self.formats.objects, data).digest()


repo = Repo(".", is_git_dir=True)
journal, pack, orders = local_journal(repo, template), Pack(repo.formats), []
lines, ends = list(journal.lines()), {batch.seq for batch in journal.batches}
original = journal.replay(FOLD).head.candidate
commit = repo.objects.read(original, "commit")
for number in range(count):
    run_id, state, batch, events = f"run-{number}", None, None, []
    candidate = pack._write("commit", commit.replace(template.encode(), run_id.encode()))
    for line in lines:
        changed = line.replace(template.encode(), run_id.encode())
        changed = changed.replace(original.encode(), candidate.encode())
        old = FOLD.parse(line if b'"resultDigest"' in line else changed, "an event")
        chained = (
            old.line.replace(old.prev.encode(), state.head.digest.encode()) if state else old.line
        )
        events.append(FOLD.parse(chained, "an event"))
        state = FOLD.apply(state, events[-1])
        if old.seq in ends:
            batch, events = write_batch(pack, run_id, events, batch, state.head), []
    orders.append(f"{batch.oid} refs/foundry/runs/{run_id}\n")
repo.git.output("index-pack", "--stdin", stdin=bytes(pack))
# As `git pack-refs` would leave them, without a file and a sync for each first.
repo.git.output("pack-refs", "--all")
packed = repo.common_dir / "packed-refs"
rows = [row for row in packed.read_text().splitlines(keepends=True) if row[0] != "#"]
packed.write_text("".join(sorted(rows + orders, key=lambda row: row.split()[1])))
