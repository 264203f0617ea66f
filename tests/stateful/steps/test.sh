# $1 names this version of the test. It lets conflict marks pass: stopping them is Foundry's job.
. "$STEPS/common.sh"
tree=$(git rev-parse 'HEAD^{tree}')
# It is named like a cache, since nothing else that a test adds to an install is passed on.
if [ -d deps ]; then log inherited $(ls deps | sed 's/\.o$//') && : >"deps/$GIT_FOUNDRY_RUN.o"; fi
for repo in a origin; do
    if trouble "push-to-$repo"; then sh "$STEPS/push.sh" $repo; fi
done
case $seen in *bug-* | *clash-*clash-*) echo found-a-bug && exit 1 ;; esac
if has_hazards && [ ! -e site/core ]; then echo cannot-import-core && exit 1; fi
if trouble test-outputs-secret; then echo "$SERVICE_TOKEN" >"$GIT_FOUNDRY_OUT/report"; fi
if trouble test-flakes; then log flaked "$1" "$tree" && exit 1; fi
[ "$GIT_FOUNDRY_STEP" != build ] || echo "$tree" >"$GIT_FOUNDRY_OUT/built"
log passed "$1" "$tree" "$seen"
