# Work that changes no file. Its outputs name the tree and flavour of it, or of the step in $1.
. "$STEPS/common.sh"
if [ $# -eq 0 ]; then
    git rev-parse 'HEAD^{tree}' >"$GIT_FOUNDRY_OUT/built"
    echo "${GIT_FOUNDRY_PARAM_FLAVOUR-none}" >"$GIT_FOUNDRY_OUT/flavour"
else
    cp "$GIT_FOUNDRY_IN/$1/built" "$GIT_FOUNDRY_IN/$1/flavour" "$GIT_FOUNDRY_OUT"
fi
