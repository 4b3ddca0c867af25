"""The report of one run."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from distillkit.report.candidates import candidate_plots, candidates_table
from distillkit.report.page import Panel, render_page
from distillkit.report.plots import Curves, loss_curves, score_against_cost
from distillkit.report.tables import METRIC_TITLES, edits_table, query_cost, run_table
from distillkit.results import Choice, Metrics

NOT_TERMS = ("phase", "step", "seconds", "grad_norm", "resumed_at", "validation")


def read_log(path: Path) -> list[dict[str, Any]]:
    """The lines that are whole. A log only draws curves, so a damaged one stops nothing."""
    lines = []
    for line in path.read_bytes().splitlines() if path.is_file() else ():
        with suppress(ValueError):
            lines.append(json.loads(line))
    return lines


def phase_curves(log: list[dict[str, Any]]) -> dict[str, Curves]:
    """For each phase, the total and every term."""
    phases: dict[str, dict[str, tuple[list[float], list[float]]]] = {}
    for line in log:
        for term in (term for term in line if term not in NOT_TERMS):
            steps, values = phases.setdefault(line["phase"], {}).setdefault(term, ([], []))
            steps.append(line["step"])
            values.append(line[term])
    return {phase: dict(curves) for phase, curves in phases.items()}


def run_report(
    title: str,
    metrics: Metrics,
    log: list[dict[str, Any]],
    panels: list[Panel],
    recipe: str,
    choice: Choice | None = None,
) -> str:
    headline = metrics["headline"]
    points = [
        (setting, cost["gflops"], scores[headline], 0.0)
        for setting, scores in metrics["retrieval"].items()
        if (cost := query_cost(metrics, setting))
    ]
    tables = run_table(metrics), edits_table(metrics), choice and candidates_table(choice)
    plots = {
        "The candidates": candidate_plots(choice) if choice else [],
        "Score against query cost": [score_against_cost(points, METRIC_TITLES[headline])],
        "Losses": [loss_curves(phase, curves) for phase, curves in phase_curves(log).items()],
    }
    return render_page(title, list(filter(None, tables)), plots, panels, recipe)
