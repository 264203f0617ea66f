# A person adds a file to main in the repository $1, while a test is running.
. "$STEPS/common.sh"
if [ "$1" = origin ]; then export GIT_DIR="$origin"; else cd "$WORLD/$1"; fi
old=$(git rev-parse main)
blob=$(echo "line-pushed-$old" | git hash-object -w --stdin)
tree=$({ git ls-tree main && printf '100644 blob %s\tpushed-%s.txt\n' "$blob" "$old"; } | git mktree)
new=$(git commit-tree -p "$old" -m "Push in the middle" "$tree")
if [ "$1" = origin ]; then
    git update-ref refs/heads/main "$new" "$old" || exit 0
else
    [ ! -e .git/HEAD.lock ] && [ ! -e .git/refs/heads/main.lock ] || exit 0
    git merge -q --ff-only "$new" || exit 0
fi
log pushed "$1" "$new"
