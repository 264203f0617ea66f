"""A project that Gradle builds. Nothing is kept, since Gradle has its cache in the user's home."""

from foundry_git.setup.projects.project import HAS_RUN_JUNIT, Folder, Project


def recognise(folder: Folder) -> Project | None:
    if not folder.has("build.gradle", "build.gradle.kts", "settings.gradle", "settings.gradle.kts"):
        return None
    wrapper = folder.script("gradlew")
    # A daemon of the user's would run the tests outside the step's isolation and its timeout.
    test = f"{wrapper or 'gradle'} --no-daemon --console=plain test\n{HAS_RUN_JUNIT}"
    return Project("Gradle", "java" if wrapper else "gradle", test, writable=("~/.gradle",))
