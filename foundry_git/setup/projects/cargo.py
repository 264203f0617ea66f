"""A Rust package or workspace."""

from foundry_git.setup.projects.project import OR_NO_TESTS, Folder, Project

# An attribute such as #[test] or #[tokio::test], a target of tests, or an example in a comment.
_HAS_TESTS = r"git grep -qE '(#\[.*test|\[\[test|//[/!] *```)' '*.rs' '*Cargo.toml'"


def recognise(folder: Folder) -> Project | None:
    if not folder.has("Cargo.toml"):
        return None
    return Project(
        "cargo",
        "cargo",
        f"cargo test --workspace\n{_HAS_TESTS} {OR_NO_TESTS}",
        setup="test -f Cargo.lock || cargo generate-lockfile",
        keep=("target",),
        setup_files=(":(glob)**/Cargo.toml", "Cargo.lock", "rust-toolchain*", "*.cargo/*"),
        writable=("~/.cargo/registry", "~/.cargo/git"),
    )
