import random
import shutil
import zlib

import pytest

from foundry_git.base.errors import Integrity
from foundry_git.git.objects import FILE, TREE, Entry, Unreadable
from foundry_git.git.repo import Repo
from tests.outside_programs import script
from tests.sweeps.damage import DAMAGES, loose, overwrite


@pytest.mark.slow
@pytest.mark.parametrize("size_bytes", [100, 9 * 2**20])
@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_object_is_refused_then_kept_aside_when_written_again(
    project, tmp_path, damage, size_bytes
):
    (file := tmp_path / "file").write_bytes(data := random.Random(1).randbytes(size_bytes))
    oid = Repo(project.path).objects.write_file(file)
    project.git("update-ref", "refs/kept", oid)
    if not loose(project, oid).exists():  # a large file goes straight into a pack
        for pack in list((project.path / ".git/objects/pack").iterdir()):
            pack.unlink()
        project.git("hash-object", "-w", file)
    DAMAGES[damage](loose(project, oid))
    objects = Repo(project.path).objects
    assert list(objects.damaged_loose()) == [oid]
    with pytest.raises(Unreadable):
        list(objects.stream(oid))
    assert objects.write_file(file) == oid
    assert b"".join(objects.stream(oid)) == data
    assert [path.stem for path in objects.damaged_dir.iterdir()] == [oid]


@pytest.mark.parametrize("size_bytes", [100, 2 * 2**20])
def test_other_bytes_under_an_objects_id_are_never_read_to_the_end(project, size_bytes):
    oid = Repo(project.path).objects.write_blob(b"a" * size_bytes)
    overwrite(loose(project, oid), zlib.compress(b"blob %d\0" % size_bytes + b"b" * size_bytes))
    with pytest.raises(Unreadable, match="damaged"):
        list(Repo(project.path).objects.stream(oid))


def test_trees_are_sorted_as_git_sorts_them(project):
    objects = Repo(project.path).objects
    file = Entry(FILE, objects.write_blob(b""))
    folder = Entry(TREE, objects.write_tree({"x": file}))
    tree = objects.write_tree({"a": folder, "a.b": file, "a0": file, "é\n": file})
    assert project.git("mktree", input=project.git("ls-tree", tree) + "\n") == tree


def test_a_tree_that_climbs_out_of_its_folder_is_refused(project):
    objects = Repo(project.path).objects
    inner = objects.write_tree({"x": Entry(FILE, objects.write_blob(b""))})
    with pytest.raises(Integrity, match="not a folder of outputs"):
        list(objects.walk(objects.write_tree({"..": Entry(TREE, inner)})))


def test_a_write_is_tried_again_if_gc_took_its_folder(project, tmp_path, monkeypatch):
    """The race is too narrow to wait for, so a `git` fails once in those words."""
    complaint = "error: unable to create temporary file: No such file or directory"
    fails_once = f'mkdir "{tmp_path}/failed" 2>/dev/null && echo "{complaint}" >&2 && exit 128'
    git, real = Repo(project.path).git, shutil.which("git")
    script(tmp_path / "bin/git", f'{fails_once}\nexec {real} "$@"')
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=":")
    assert git.text("write-tree") == project.git("rev-parse", "@^{tree}")
