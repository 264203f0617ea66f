# A script that stands in for a coding agent. It knows one change for each of the demo's runs.
set -e
edit() {
    sed "$2" "$1" > "$1.new"
    mv "$1.new" "$1"
}
echo "I was told:"
sed 's/^/  /'
case $GIT_FOUNDRY_RUN.$GIT_FOUNDRY_ATTEMPT in
last-page.1)
    edit pages.py 's/int(last))/int(last) + 1)/; s/return pages/return sorted(set(pages))/'
    edit test_pages.py 's/^}/    "1-3": [1, 2, 3],\
}/' ;;
last-page.2)
    edit pages.py 's/^def parse(text):/&\
    """The pages that `text` names, in order and once each."""/
s/^        first, _, last = .*/&\
        if last and int(last) < int(first):\
            raise ValueError(f"{part} runs backwards")/' ;;
commas.1) edit pages.py 's/argv\[1]))/argv[1]), sep=",")/' ;;
readme.1) printf '# pages\n\nTurns `1-3,7` into a list of pages.\n' > README.md ;;
changelog.1) printf '# Changes\n\n- Parse page ranges.\n' > CHANGES.md ;;
open-range.1)
    echo 'Where should "7-" end? The parser is not told how many pages there are.' > "$GIT_FOUNDRY_QUESTION" ;;
fuzz.1)
    for round in $(seq 300); do
        echo "round $round: a real agent would be at work here"
        sleep 1
    done
    echo "Nothing found." > FUZZING.md ;;
*)
    echo "I only stand in for an agent, so I note that in a file."
    echo "Attempt $GIT_FOUNDRY_ATTEMPT was asked for." >> "NOTES-$GIT_FOUNDRY_RUN.md" ;;
esac
