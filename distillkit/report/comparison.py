"""A comparison's summary, and its table, files and page."""

import json
import math
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean, median, stdev
from typing import Any

from distillkit.evaluation.significance import CONFIDENCE, BySeed, beats, paired_difference, winner
from distillkit.report.page import Panel, render_page
from distillkit.report.plots import Curves, loss_curves, score_against_cost
from distillkit.report.runs import phase_curves, read_log
from distillkit.report.tables import METRIC_TITLES, Table, judged_setting, percent, query_cost, to_csv
from distillkit.results import Comparison, Metrics

FILES = ("results.json", "results.md", "results.csv", "report.html")
MIN_GAP = 0.02  # a share of less than two points says nothing


@dataclass
class RowResults:
    metrics: dict[int, Metrics] = field(default_factory=dict)  # by seed
    folders: dict[int, Path] = field(default_factory=dict)
    errors: dict[int, str] = field(default_factory=dict)


def summarise(results: dict[str, RowResults], setting: str | None) -> Comparison:
    rows: list[dict[str, Any]] = [
        {"name": name, "errors": row.errors} | _describe(row, setting) for name, row in results.items()
    ]
    scored = [row for row in rows if "scores" in row]
    # Agreement measures a row against its own teacher, and a teacher alone agrees with itself.
    alike = [row for row in scored if _shares_teacher(results[row["name"]], results[scored[0]["name"]])]
    run: Any = next((metrics for row in results.values() for metrics in row.metrics.values()), {})
    comparable = [row for row in alike if row["setting"] != "teacher" or "agreement_with" not in run]
    baseline = rows[0]["scores"] if rows[0] in comparable else {}
    for row in (row for row in rows[1:] if "scores" in row):
        row["difference"] = paired_difference(row["scores"], baseline) if row in comparable else None
        row["verdict"] = _verdict(row["scores"], baseline) if row in comparable else "not comparable"
    gap = _gap(comparable, run.get("headline"))
    for row in scored:
        closes = gap and row in comparable and row["setting"] == "asymmetric"
        row["gap_closed"] = (row["mean"] - gap["naive"]) / (gap["teacher"] - gap["naive"]) if gap and closes else None
    return {
        "metric": run.get("headline"),
        "scored_on": run.get("scored_on"),
        "winner": winner({row["name"]: row["scores"] for row in comparable}) if alike == scored else None,
        "comparable": alike == scored,
        "gap": gap,
        "rows": rows,
    }


def _shares_teacher(row: RowResults, first: RowResults) -> bool:
    seeds = row.metrics.keys() & first.metrics.keys()
    return all(row.metrics[seed].get("agreement_with") == first.metrics[seed].get("agreement_with") for seed in seeds)


def _gap(rows: list[dict[str, Any]], metric: str | None) -> dict[str, Any] | None:
    """From the best score that needs no training up to the teacher's, at the first row's teacher and query size."""
    having = [row for row in rows if "naive" in row["retrieval"]]
    if not having:
        return None
    teacher = having[0]["retrieval"]["teacher"][metric]
    alike = [
        row
        for row in having
        if row["size"] == having[0]["size"] and math.isclose(row["retrieval"]["teacher"][metric], teacher, abs_tol=1e-3)
    ]
    best = max(alike, key=lambda row: row["retrieval"]["naive"][metric])
    naive = best["retrieval"]["naive"][metric]
    return {"naive": naive, "teacher": teacher, "row": best["name"]} if teacher - naive >= MIN_GAP else None


def _verdict(scores: BySeed, baseline: BySeed) -> str:
    if (shared := len(scores.keys() & baseline.keys())) < 2:
        return "needs 2 seeds" if shared else ""
    return "better" if beats(scores, baseline) else "worse" if beats(baseline, scores) else "within noise"


def _describe(row: RowResults, setting: str | None) -> dict[str, Any]:
    if not row.metrics:
        return {}
    runs = list(row.metrics.values())
    metric, first = runs[0]["headline"], runs[0]["retrieval"]
    shared = [name for name in first if all(name in run["retrieval"] for run in runs)]
    setting = setting if setting in shared else judged_setting(shared)
    assert setting
    scores = {seed: run["retrieval"][setting][metric] for seed, run in row.metrics.items()}
    means = {name: _mean([run["retrieval"][name] for run in runs]) for name in shared}
    costed = {"untrained": "student", "verified": judged_setting(shared)}.get(setting, setting)
    costs: list[Any] = [query_cost(run, costed) or {} for run in runs]
    phases = {
        name: fmean(r["phases"][name]["seconds"] + r["phases"][name]["cached_seconds"] for r in runs)
        for name in runs[0]["phases"]
    }
    return {
        "setting": setting,
        "scores": scores,
        "mean": means[setting][metric],
        "std": stdev(scores.values()) if len(scores) > 1 else None,
        "size": costs[0]["size"],
        "gflops": costs[0]["gflops"],
        "latency_ms": median(cost["latency_ms"] for cost in costs),
        "training_seconds": sum(phases.values()),
        "phase_seconds": phases,
        "retrieval": means,
        "runs": {seed: str(folder) for seed, folder in row.folders.items()},
    }


def _mean(values: list[Any]) -> Any:
    return (
        {key: _mean([value[key] for value in values if key in value]) for key in values[0]}
        if isinstance(values[0], dict)
        else fmean(values)
    )


def _second_metric(summary: Comparison) -> str | None:
    return {"map": "recall_at_1", "micro_ap": "top1"}.get(summary["metric"] or "")


def comparison_table(summary: Comparison) -> Table:
    second, rows = _second_metric(summary), []
    for row in summary["rows"]:
        if "mean" not in row:
            rows.append([row["name"], "failed", *[""] * 8])
            continue
        difference = row.get("difference") or {"mean": None, "low": None}
        interval = (
            ""
            if difference["low"] is None
            else f" ({percent(difference['low'], '+')}, {percent(difference['high'], '+')})"
        )
        rows.append(
            [
                row["name"],
                percent(row["mean"]) + ("" if row["std"] is None else f" ± {percent(row['std'])}"),
                percent(difference["mean"], "+") + interval,
                row.get("verdict", "baseline"),
                percent(row["retrieval"][row["setting"]].get(second)),
                percent(row["gap_closed"]),
                row["setting"],
                f"{row['gflops']:.2f}",
                f"{row['latency_ms']:.1f}",
                " + ".join(f"{seconds:.0f}" for seconds in row["phase_seconds"].values()),
            ]
        )
    titles = [METRIC_TITLES.get(name or "", "") for name in (summary["metric"], second)]
    header = [
        "row",
        titles[0],
        "difference",
        "verdict",
        titles[1],
        "gap closed",
        "setting",
        "GFLOPs",
        "ms",
        "training s",
    ]
    outcome = f"Winner: {summary['winner']}." if summary["winner"] else "No row beats all the others beyond the noise."
    if not summary["comparable"]:
        outcome = "No winner: without labels a row is scored against its own teacher, and these rows do not share one."
    notes = [
        f"In %, on {summary['scored_on']} data: mean ± standard deviation over seeds, and the paired difference from "
        f"the first row with its {CONFIDENCE:.0%} interval. Training time is by phase, cached work included.",
        *([_gap_note(summary["gap"])] if summary["gap"] else []),
        *([outcome] if len(rows) > 1 else []),
        *(
            f"{row['name']}, seed {seed}, failed: {' '.join(error.split())}"
            for row in summary["rows"]
            for seed, error in row["errors"].items()
        ),
    ]
    return Table(header, rows, notes)


def _gap_note(gap: dict[str, Any]) -> str:
    return (
        f"The gap runs from {percent(gap['naive'])}, the naive score of the row {gap['row']}, "
        f"to the teacher's {percent(gap['teacher'])}."
    )


def comparison_files(title: str, summary: Comparison, logs: dict[str, Path], panels: list[Panel]) -> dict[str, str]:
    """The text of each of `FILES`."""
    table, scored = comparison_table(summary), [row for row in summary["rows"] if "mean" in row]
    by_phase: dict[str, Curves] = {}
    for name, log in logs.items():
        for phase, curves in phase_curves(read_log(log)).items():
            by_phase.setdefault(phase, {})[name] = curves["loss"]
    points = [(row["name"], row["gflops"], row["mean"], row["std"] or 0) for row in scored]
    plots = {
        "Score against query cost": [score_against_cost(points, METRIC_TITLES[summary["metric"] or ""])]
        if points
        else [],
        "Total loss, first seed": [loss_curves(phase, curves) for phase, curves in by_phase.items()],
    }
    return {
        "results.json": json.dumps(summary, indent=2) + "\n",
        "results.md": table.markdown(),
        "results.csv": to_csv([_record(row) for row in summary["rows"]]),
        "report.html": render_page(title, [table], plots, panels),
    }


def _record(row: dict[str, Any]) -> dict[str, Any]:
    columns = "name", "setting", "mean", "std", "verdict", "gap_closed", "gflops", "latency_ms", "training_seconds"
    difference = {f"difference_{key}": (row.get("difference") or {}).get(key) for key in ("mean", "low", "high")}
    return (
        {key: row.get(key) for key in columns}
        | difference
        | {"seeds": len(row.get("scores", ())), "errors": "; ".join(row["errors"].values())}
    )
