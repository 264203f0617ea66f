"""A Go module."""

from foundry_git.setup.projects.project import OR_NO_TESTS, Folder, Project

_HAS_TESTS = "go list -f '{{.TestGoFiles}}{{.XTestGoFiles}}' ./... | grep -q _test.go"


def recognise(folder: Folder) -> Project | None:
    if not folder.has("go.mod"):
        return None
    test = f"go test ./...\n{_HAS_TESTS} {OR_NO_TESTS}"
    return Project("go", "go", test, writable=("~/.cache/go-build", "~/go/pkg"))
