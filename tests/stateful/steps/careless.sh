# What careless steps do. Only a history with hazards reads this.

# Prints every secret that reaches this step, as programs do.
spill() {
    for name in SHIPPING ELSEWHERE SERVICE_TOKEN; do
        value=$(printenv $name) || continue
        log had $name
        echo "$name=$value"
        printf 'a long enough user name, so that the line is wrapped:%s' "$value" | base64
        echo "$value" | sed 's|/|%2F|g; s|+|%2B|g; s|"|%22|g'
        echo "$value" | sed 's|"|\\"|g'
    done
}

# The agent calls this when its edits are made.
slip() {
    if [ -n "$feedback" ]; then
        rm -f needs/unknown && : >needs/core
        if trouble repair-drops-dependency; then rm needs/core; fi
    fi
    if trouble agent-drops-dependency; then rm -f needs/core; fi
    if trouble agent-adds-unknown-dependency; then : >needs/unknown; fi
    if trouble agent-writes-secret; then echo "$SERVICE_TOKEN" >settings; fi
    if trouble agent-encodes-secret; then echo "me:$SERVICE_TOKEN" | base64 >settings; fi
    if trouble agent-tells-secret; then echo "Use $SERVICE_TOKEN" >"$GIT_FOUNDRY_MESSAGE"; fi
    if trouble agent-writes-in-the-way; then : >"$story.data"; fi
}

# With nothing to put away, `git stash` saves nothing, and `pop` takes whatever is there.
try_without_edits() {
    git stash -q
    if git stash pop -q; then git checkout -q HEAD -- notes; fi
}
