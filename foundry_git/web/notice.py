"""What the page has to tell a person, besides how runs stand."""

from dataclasses import dataclass, field

from foundry_git.base.errors import FoundryError
from foundry_git.base.reporter import Reporter


@dataclass
class Notice(Reporter):
    text: str = ""
    warnings: list[str] = field(default_factory=list)
    #: What went wrong after `text` was done.
    error: FoundryError | None = None

    def warning(self, text: str) -> None:
        self.warnings.append(text)
