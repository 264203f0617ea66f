#compdef git-foundry
#description run multi-step work on a repository
# Save this as _git-foundry in a folder of $fpath, or evaluate it after compinit.

# Zsh's completion of Git calls this too, for "git foundry".
_git-foundry() {
    local line
    local -a choices
    for line in ${(f)"$(git foundry completion --complete -- "${(@Q)words[2,CURRENT-1]}" "${(Q)PREFIX}" 2>/dev/null)"}; do
        choices+=("${${line%%$'\t'*}//:/\\:}${${line#*$'\t'}:+:${line#*$'\t'}}")
    done
    compset -P '--[^=]#='
    if (( $#choices )); then
        _describe -V 'git foundry' choices
    else
        _files
    fi
}

if [[ $funcstack[1] == _git-foundry ]]; then
    _git-foundry "$@"
else
    compdef _git-foundry git-foundry
fi
