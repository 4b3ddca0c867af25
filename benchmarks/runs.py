"""Whole short runs on few and many photos, small and large: what a run costs besides its steps."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import distillkit
from benchmarks.embedding import write_photos
from benchmarks.harness import Settings, isolated, timed
from distillkit.report.tables import Table

FOLDERS = [((160, 160), 1_000), ((160, 160), 10_000), ((4000, 3000), 150)]
JOB = {"phases.joint.steps": 20, "student.size": 64}


def check_and_run(photos: Path, overrides: dict[str, Any]) -> tuple[float, float, float]:
    check, run, overrides = distillkit.check, distillkit.run, overrides | {"data.root": photos}
    checking = timed(check, "best/copies-small", overrides)
    with TemporaryDirectory() as out:
        running = timed(run, "best/copies-small", out, overrides)
        return checking, running, json.loads(Path(out, "metrics.json").read_bytes())["phases"]["joint"]["seconds"]


def measure(settings: Settings) -> Table:
    table = Table(["JPEGs", "cache", "check, s", "run, s", "of which training", "peak GB"], [])
    for size, count in FOLDERS:
        with TemporaryDirectory() as scratch:
            write_photos(settings.photos, folder := Path(scratch, "photos"), size, count)
            for cache in ("on", "off") if size[0] > 1000 else ("on",):
                runtime = {"runtime": {"device": settings.device} | ({"cache_gb": 0} if cache == "off" else {})}
                seconds, peak = isolated(check_and_run, folder, JOB | runtime)
                table.rows.append([f"{count:,} of {size[0]} x {size[1]}", cache, *(f"{s:.1f}" for s in seconds), peak])
    return table
