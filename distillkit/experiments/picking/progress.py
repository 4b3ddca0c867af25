"""What a pick has found so far, kept so that the same command resumes."""

import json
from dataclasses import dataclass, field

from distillkit.experiments.folder import discard_run
from distillkit.ledger import Ledger
from distillkit.recipe.schema import Options
from distillkit.results import Candidate, Skipped

FOLDER, MARKER, PROGRESS, TRIALS = "picking", "picking.json", "progress.json", "trials"


@dataclass
class Progress:
    ledger: Ledger
    screened: list[int] = field(default_factory=list)  # places among the pairs of a teacher and a student
    candidates: list[Candidate] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
    winner: int | None = None
    steps: dict[str, int] = field(default_factory=dict)  # of the winner's phases

    @classmethod
    def load(cls, ledger: Ledger) -> "Progress":
        """Damaged or edited progress is not trusted, and the search starts again."""
        if not ledger.is_ours(PROGRESS):
            return cls(ledger)
        return cls(ledger, **json.loads((ledger.folder / PROGRESS).read_bytes()))

    def save(self) -> None:
        self.ledger.write_json(PROGRESS, {key: value for key, value in vars(self).items() if key != "ledger"})

    def skip(self, teacher: Options, student: Options, reason: str) -> None:
        self.skipped.append({"teacher": teacher, "student": student, "reason": reason})


def discard_progress(ledger: Ledger) -> None:
    for trial in ledger.folder.glob(f"{TRIALS}/[0-9]*"):
        discard_run(trial)
    ledger.remove([PROGRESS])
