"""The floor: one synced transaction to reserve, and one to complete."""

import sys
import time

import apsw

connection = apsw.Connection("bare.sqlite")
connection.execute("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL").fetchall()
connection.execute("CREATE TABLE effects (key TEXT PRIMARY KEY, result TEXT) WITHOUT ROWID")

start = time.perf_counter()
for number in range(int(sys.argv[2])):
    connection.execute("INSERT INTO effects VALUES (?, NULL)", (f"effect-{number}",))
    connection.execute("UPDATE effects SET result = 'null' WHERE key = ?", (f"effect-{number}",))
print(time.perf_counter() - start)
