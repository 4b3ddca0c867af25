"""A comparison's summary, and its table, files and page."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean, median, stdev
from typing import Any

from distillkit.evaluation.significance import CONFIDENCE, BySeed, beats, paired_difference, winner
from distillkit.files import write_json, write_text
from distillkit.report.page import Gallery, write_page
from distillkit.report.plots import Curves, loss_curves, score_against_cost
from distillkit.report.runs import phase_curves
from distillkit.report.tables import METRIC_TITLES, Table, judged_setting, percent, query_cost, to_csv


@dataclass
class RowResults:
    metrics: dict[int, dict[str, Any]] = field(default_factory=dict)  # by seed
    folders: dict[int, Path] = field(default_factory=dict)
    errors: dict[int, str] = field(default_factory=dict)


def summarise(results: dict[str, RowResults], setting: str | None) -> dict[str, Any]:
    rows: list[dict[str, Any]] = [
        {"name": name, "errors": row.errors} | _describe(row, setting) for name, row in results.items()
    ]
    scores = {row["name"]: row["scores"] for row in rows if "scores" in row}
    baseline = rows[0].get("scores", {})
    for row in (row for row in rows[1:] if "scores" in row):
        row["difference"] = paired_difference(row["scores"], baseline)
        row["verdict"] = _verdict(row["scores"], baseline)
    run = next((metrics for row in results.values() for metrics in row.metrics.values()), {})
    return {"metric": run.get("headline"), "scored_on": run.get("scored_on"), "winner": winner(scores), "rows": rows}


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
    gap = means["teacher"][metric] - means["naive"][metric] if "naive" in means and setting == "asymmetric" else 0
    costs = [query_cost(run, "student" if setting == "untrained" else setting) or {} for run in runs]
    phases = {
        name: fmean(r["phases"][name]["seconds"] + r["phases"][name]["cached_seconds"] for r in runs)
        for name in runs[0]["phases"]
    }
    return {
        "setting": setting,
        "scores": scores,
        "mean": means[setting][metric],
        "std": stdev(scores.values()) if len(scores) > 1 else None,
        "gap_closed": (means[setting][metric] - means["naive"][metric]) / gap if gap > 0 else None,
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


def _second_metric(summary: dict[str, Any]) -> str | None:
    return {"map": "recall_at_1", "micro_ap": "top1"}.get(summary["metric"])


def comparison_table(summary: dict[str, Any]) -> Table:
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
    notes = [
        f"In %, on {summary['scored_on']} data: mean ± standard deviation over seeds, and the paired difference from "
        f"the first row with its {CONFIDENCE:.0%} interval. Training time is by phase, cached work included.",
        *([outcome] if len(rows) > 1 else []),
        *(
            f"{row['name']}, seed {seed}, failed: {' '.join(error.split())}"
            for row in summary["rows"]
            for seed, error in row["errors"].items()
        ),
    ]
    return Table(header, rows, notes)


def write_comparison(folder: Path, summary: dict[str, Any], logs: dict[str, Path], galleries: list[Gallery]) -> None:
    table, scored = comparison_table(summary), [row for row in summary["rows"] if "mean" in row]
    write_json(folder / "results.json", summary)
    write_text(folder / "results.md", table.markdown())
    write_text(folder / "results.csv", to_csv([_record(row) for row in summary["rows"]]))
    by_phase: dict[str, Curves] = {}
    for name, log in logs.items():
        for phase, curves in phase_curves([json.loads(line) for line in log.read_bytes().splitlines()]).items():
            by_phase.setdefault(phase, {})[name] = curves["loss"]
    points = [(row["name"], row["gflops"], row["mean"], row["std"] or 0) for row in scored]
    plots = {
        "Score against query cost": [score_against_cost(points, METRIC_TITLES[summary["metric"]])] if points else [],
        "Total loss, first seed": [loss_curves(phase, curves) for phase, curves in by_phase.items()],
    }
    write_page(folder / "report.html", folder.resolve().name, [table], plots, galleries)


def _record(row: dict[str, Any]) -> dict[str, Any]:
    columns = "name", "setting", "mean", "std", "verdict", "gap_closed", "gflops", "latency_ms", "training_seconds"
    difference = {f"difference_{key}": (row.get("difference") or {}).get(key) for key in ("mean", "low", "high")}
    return (
        {key: row.get(key) for key in columns}
        | difference
        | {"seeds": len(row.get("scores", ())), "errors": "; ".join(row["errors"].values())}
    )
