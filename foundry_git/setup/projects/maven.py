"""A project that Maven builds. Nothing is kept, since Maven has its cache in the user's home."""

from foundry_git.setup.projects.project import HAS_RUN_JUNIT, Folder, Project


def recognise(folder: Folder) -> Project | None:
    if not folder.has("pom.xml"):
        return None
    wrapper = folder.script("mvnw")
    test = f"{wrapper or 'mvn'} --batch-mode --no-transfer-progress test\n{HAS_RUN_JUNIT}"
    writable = ("~/.m2/repository", "~/.m2/wrapper")
    return Project("Maven", "java" if wrapper else "mvn", test, writable=writable)
