# Makes the edits in its arguments, or else in the story: FILE:title, :end, :bug or :clash.
. "$STEPS/common.sh"
[ $# -eq 0 ] || edits=$*
stamp=$story-$GIT_FOUNDRY_RUN-$GIT_FOUNDRY_STEP-$GIT_FOUNDRY_ATTEMPT
[ ! -d deps ] || : >deps/an-agent
feedback=
while read -r line || [ -n "$line" ]; do feedback="$feedback $line"; done <"$GIT_FOUNDRY_FEEDBACK"

tokens=$((${#stamp} + ${#seen}))
echo '{"type": "step_finish", "part": {"tokens": {"input": '$tokens'}}}'
log used $tokens

# Passes each line of a file to a function, which calls `keep` for what is to stay.
rewrite() {
    kept=
    while read -r line _; do "$2" "$line"; done <"$1"
    printf '%s\n' $kept >"$1"
}
keep() { kept="$kept $1"; }
add() { keep "$1" && log added "$1"; }
append() { echo "$2" >>"$1" && log added "$2"; }

retitle() {
    [ -n "$kept" ] || add "title-$stamp-$file"
    case $1 in title-*) log removed "$1" ;; *) keep "$1" ;; esac
}
mend() { case $1 in bug-* | clash-*) log removed "$1" ;; *) keep "$1" ;; esac }
settle() {
    case $side:$1 in
    *:'<<<<<<<') side=main ;;
    *:=======) side=run ;;
    *:'>>>>>>>') side= ;;
    main:title-*) log removed "$1" ;;
    *) keep "$1" ;;
    esac
}

case $feedback in *'holds the value of a secret'*) rm -f settings && exit ;; esac
if trouble agent-pops-stash; then try_without_edits; fi
if trouble agent-crashes; then
    if [ -n "${RETRIED-}" ]; then
        append "$story.txt" "line-$stamp-before-a-retry" && log retried
    else
        echo "half-done-$stamp" >>a.txt
    fi
    exit 1
fi
if trouble agent-asks; then
    append "$story.txt" "line-$stamp-before-asking"
    echo "Shall I go on?" >"$GIT_FOUNDRY_QUESTION"
    log asked
    exit
fi
# It takes back an empty protected file when it is told to, and insists on any other.
if trouble agent-touches-protected; then : >protected; fi
if trouble agent-insists-on-protected; then echo mine >protected; fi
case $feedback in *'are protected'*) [ -s protected ] || rm -f protected ;; esac
case $seen in *'<<<<<<<'*)
    if trouble agent-leaves-marks; then
        append "$story.txt" "line-$stamp-beside-marks"
    else
        side=
        for file in *.txt; do rewrite "$file" settle; done
    fi
    exit
    ;;
esac
case $feedback in
*conflict*) # with no marks to go by, the title is all that it takes for disputed
    file=${edits%%:*}
    [ -e "$file" ] || echo "title-none" >"$file"
    rewrite "$file" retitle
    exit
    ;;
*found-a-bug*) for file in *.txt; do rewrite "$file" mend; done ;;
esac
for edit in $edits; do
    file=${edit%:*}
    case $edit in
    *:title) rewrite "$file" retitle ;;
    *:end) for n in 1 2 3; do append "$file" "line-$stamp-$file-$n"; done ;;
    *:bug) [ -n "$feedback" ] || append "$file" "bug-$stamp" ;;
    *:clash)
        append "$file" "line-$stamp"
        [ -n "$feedback" ] || append "$file" "clash-$stamp"
        ;;
    esac
done
if has_hazards; then slip; fi
