# The command of the key $1. Each time that it does its work, it adds a line to that key's file.
set -eu
trouble() { [ -e "$WORLD/trouble-$1" ] && rm "$WORLD/trouble-$1"; }
if trouble once-fails-before; then exit 1; fi
echo acted >>"$WORLD/key-$1"
if trouble once-fails-after; then exit 1; fi
