"""Results as plain tables, and those as terminal text, Markdown and CSV."""

import csv
import io
import re
from collections.abc import Container
from dataclasses import dataclass, field
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from distillkit.console import printable
from distillkit.results import Cost, Metrics

METRIC_TITLES = {
    "map": "mAP",
    "map_trapezoid": "mAP (trapezoid)",
    "map_at_r": "mAP@R",
    "recall_at_1": "R@1",
    "top1": "top-1",
    "micro_ap": "micro-AP",
    "recall_at_p90": "R@P90",
    "sources_listed": "sources listed",
    "wrongly_matched": "wrongly matched",
    "agreement_at_10": "agreement@10",
}
QUERY_MODELS = {"asymmetric": "student"}  # where a setting's cost stands under another name


@dataclass
class Table:
    header: list[str]
    rows: list[list[str]]
    notes: list[str] = field(default_factory=list)
    verdicts: list[str] = field(default_factory=list)  # what the reader must know first

    def print(self) -> None:
        table = RichTable(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
        for column, title in enumerate(self.header):
            is_number = column and all(re.match(r"[-+\d]|$", row[column]) for row in self.rows)
            table.add_column(Text(title), justify="right" if is_number else "left", overflow="fold")
        for row in self.rows:
            table.add_row(*(Text(printable(cell)) for cell in row))
        console = Console()
        if not console.is_terminal:  # a pipe has no edge to wrap at
            console.width = 10_000
        for verdict in self.verdicts:
            console.print(Text(printable(verdict), "bold"), end="\n\n")
        console.print(table, *(Text(printable(note)) for note in self.notes), sep="\n")

    def markdown(self) -> str:
        rows = [[_markdown_text(cell) for cell in row] for row in (self.header, *self.rows)]
        rows.insert(1, ["---"] * len(self.header))
        return "".join(f"| {' | '.join(row)} |\n" for row in rows) + "".join(
            f"\n{_markdown_text(n)}\n" for n in self.notes
        )


def _markdown_text(text: str) -> str:
    return re.sub(r"([\\`*\[\]<>|&]|(?<!\w)_)", r"\\\1", printable(text))


def to_csv(records: list[dict[str, Any]]) -> str:
    """A spreadsheet would run text that starts like a formula, so such text gets a leading apostrophe."""

    def cell(value: Any) -> Any:
        return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(tuple("=+-@")) else value

    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(key for record in records for key in record)))
    writer.writeheader()
    writer.writerows({key: cell(value) for key, value in record.items()} for record in records)
    return text.getvalue()


def percent(value: float | None, sign: str = "") -> str:
    return "" if value is None else f"{100 * value:{sign}.1f}"


def judged_setting(settings: Container[str]) -> str:
    """The setting that a run is made for."""
    return next(name for name in ("asymmetric", "student", "teacher") if name in settings)


def judged_score(metrics: Metrics) -> float:
    return metrics["retrieval"][judged_setting(metrics["retrieval"])][metrics["headline"]]


def query_cost(metrics: Metrics, setting: str) -> Cost | None:
    return metrics["cost"].get(QUERY_MODELS.get(setting, setting))


def run_table(metrics: Metrics) -> Table:
    retrieval, data = metrics["retrieval"], metrics["data"]
    names = [name for name in METRIC_TITLES if any(name in scores for scores in retrieval.values())]
    rows = []
    for setting, scores in retrieval.items():
        cost = query_cost(metrics, setting)
        costs = [f"{cost['size']}", f"{cost['gflops']:.2f}", f"{cost['latency_ms']:.1f}"] if cost else [""] * 3
        rows.append([setting, *(percent(scores.get(name)) for name in names), *costs])
    counts = {
        "queries_without_positive": "queries have no positive and are left out",
        "unreadable": "unreadable images are left out",
        "in_train_and_test": "images were both in the training data and held out",
        "repeated": "held-out files repeat another's bytes, and count once",
        "trained_on_left_out": "images were trained on, and are left out",
        "test_images_trained_on": "scored images were trained on, so the scores are too good",
    }
    notes = [f"Scores in %, on {data['test_images']} {metrics['scored_on']} images."]
    if "verified" in retrieval:
        notes.append("Verified is what `search` answers; the other rows rank by the whole image's embedding alone.")
    notes += [f"{data[key]} {text}." for key, text in counts.items() if data.get(key)]
    for name, phase in metrics.get("phases", {}).items():
        if phase.get("out_of_time"):
            notes.append(f"Time ran out in the phase {name}, after {phase['steps']} steps.")
        if phase.get("kept_step") == 0:
            notes.append(f"The phase {name} did not help on the validation images, so its training was taken back.")
    if zooms := [phase["zoom"] for phase in metrics.get("phases", {}).values() if phase.get("zoom", 1) != 1]:
        notes.append(f"The student zooms in on the middle {1 / zooms[-1]:.0%} of each side of the teacher's view.")
        if metrics.get("scoring"):
            notes.append("So do naive and untrained.")
    header = ["setting", *(METRIC_TITLES[name] for name in names), "query px", "GFLOPs", "ms"]
    return Table(header, rows, notes, shortfalls(metrics))


def shortfalls(metrics: Metrics) -> list[str]:
    """Where something that needs no training beats the student, with what to try."""
    scores = {setting: found[metrics["headline"]] for setting, found in metrics["retrieval"].items()}
    if (judged := judged_setting(scores)) == "teacher":
        return []

    def loses_to(setting: str, what: str, advice: str) -> list[str]:
        if round(100 * scores.get(setting, 0), 1) <= round(100 * scores[judged], 1):
            return []
        ours, theirs, metric = percent(scores[judged]), percent(scores[setting]), METRIC_TITLES[metrics["headline"]]
        return [f"The student ({judged}: {ours} {metric}) is worse than {what} ({setting}: {theirs}). {advice}"]

    retry = "lr: auto with more steps, or `distillkit pick`" if judged == "asymmetric" else "lr: auto with more steps"
    naive_advice = f"Use the teacher at that size, or try {retry}."
    if "naive" in scores and (ratio := metrics["cost"]["naive"]["gflops"] / metrics["cost"]["student"]["gflops"]) > 1.1:
        naive_advice = f"That takes {ratio:.1f} times the student's FLOPs. If you can afford it, use it."
    untrained_advice = f"Try {retry}."
    if judged == "asymmetric":
        best = max(("untrained", "student"), key=lambda setting: scores.get(setting, 0))
        untrained_advice = f"If you can embed the gallery again, use the run's {best}/ for both. Otherwise try {retry}."
    untrained = loses_to("untrained", "the untrained small model on a gallery of its own", untrained_advice)
    return loses_to("naive", "the teacher given the same small queries", naive_advice) + untrained


def edits_table(metrics: Metrics) -> Table | None:
    by_setting = {
        name: scores["top1_by_edit"] for name, scores in metrics["retrieval"].items() if "top1_by_edit" in scores
    }
    edits: dict[str, float] = next(iter(by_setting.values()), {})
    rows = [[edit, *(percent(scores.get(edit)) for scores in by_setting.values())] for edit in edits]
    return Table(["top-1 by edit", *by_setting], rows) if rows else None
