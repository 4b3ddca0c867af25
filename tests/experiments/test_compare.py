import csv
import json

import optuna
import pytest
from helpers import PLUGINS, cli, write_yaml

from distillkit import DistillkitError, compare, run, tune
from distillkit.errors import Interrupted
from distillkit.experiments.setup import load_recipe
from distillkit.training.loop import PhaseLoop

NASTY = "=1+1|<script>$\\x$"


@pytest.fixture
def trained(monkeypatch, cold_cache):
    """The names of the phases that really train."""
    names, original = [], PhaseLoop.run
    monkeypatch.setattr(PhaseLoop, "run", lambda loop, *given: names.append(loop.name) or original(loop, *given))
    return names


def test_a_suite_shares_teachers_reports_failures_and_resumes(recipe, finished, tmp_path, trained, monkeypatch):
    variants = {
        "full": {},
        NASTY: {"phases.distill.lr": 0.01},
        "buggy": {"phases.distill.losses.trouble.type": f"{PLUGINS}:Trouble"},
        "misspelt": {"phases.distil.lr": 1},
    }
    suite, out = (
        write_yaml(tmp_path / "suite.yaml", {"base": str(recipe), "variants": variants, "seeds": 2}),
        tmp_path / "out",
    )
    monkeypatch.setenv("TROUBLE", "bug@1")
    result = cli("compare", suite, "--out", out)
    assert result.exit_code == 1 and "a bug in the plugin" in result.stdout and "plugins.py" in result.stderr
    assert trained.count("teacher") == 2
    full, nasty, buggy, misspelt = json.loads((out / "results.json").read_text())["rows"]
    assert full["scores"]["0"] == json.loads((finished / "metrics.json").read_text())["retrieval"]["asymmetric"]["map"]
    assert nasty["difference"]["mean"] == pytest.approx(nasty["mean"] - full["mean"])
    assert nasty["phase_seconds"]["teacher"] == full["phase_seconds"]["teacher"] > 0
    assert len(buggy["errors"]) == 2 and misspelt["errors"]
    assert [row["name"] for row in csv.DictReader((out / "results.csv").open())][1] == "'" + NASTY
    assert "<script>" not in (out / "report.html").read_text() and "\\|\\<script" in (out / "results.md").read_text()

    trained.clear()
    monkeypatch.delenv("TROUBLE")
    variants["full"] = {"phases.distill.steps": 2}
    del variants["misspelt"]
    summary = compare(write_yaml(suite, {"base": str(recipe), "variants": variants}), out, seeds=2)
    assert trained == ["distill"] * 4 and not any(row["errors"] for row in summary["rows"])
    assert len(list((out / "runs" / "full").iterdir())) == 4


def test_a_grid_on_validation_data_over_two_devices(recipe, tmp_path):
    suite = write_yaml(tmp_path / "suite.yaml", {"base": str(recipe), "grid": {"student.size": [24, 32]}})
    summary = compare(suite, tmp_path / "out", seeds=1, split="val", devices=["cpu", "cpu"])
    assert summary["rows"][1]["verdict"] == "needs 2 seeds"
    assert [row["name"] for row in summary["rows"]] == ["student.size=24", "student.size=32"]
    assert summary["scored_on"] == "val" and summary["winner"] is None
    assert summary["rows"][0]["gflops"] < summary["rows"][1]["gflops"]


def test_rows_with_other_splits_are_refused(recipe, tmp_path):
    other = write_yaml(tmp_path / "other.yaml", {"extends": str(recipe), "data": {"split_seed": 1}})
    with pytest.raises(DistillkitError, match=r"data\.split_seed: 0 -> 1"):
        compare([recipe, other], tmp_path / "out")


def test_tune_resumes_never_scores_test_and_writes_a_recipe_that_runs(recipe, tmp_path, trained, monkeypatch):
    span = {"low": 1e-4, "high": 0.1, "log": True}
    overrides = {
        "tune": {"ranges": {"phases.distill.lr": span, "phases.distill.losses.relational_ss.weight": span}},
        "phases.distill.losses.relational_ss": None,
        "phases.distill.losses.trouble.type": f"{PLUGINS}:Trouble",
    }
    out = tmp_path / "a %20 study?"
    monkeypatch.setenv("TROUBLE", "SIGINT@1")
    with pytest.raises(Interrupted):
        tune(recipe, out, overrides, trials=2)
    tune(recipe, out, overrides, trials=1)
    monkeypatch.delenv("TROUBLE")
    monkeypatch.setattr(optuna.pruners.MedianPruner, "prune", lambda _, study, trial: trial.number == 1)
    best = tune(recipe, out, overrides, trials=3)
    assert trained == ["teacher", *["distill"] * 4]
    scored = [json.loads(path.read_text()) for path in sorted(out.glob("trials/*/metrics.json"))]
    assert [metrics["scored_on"] for metrics in scored] == ["val", "val"]
    assert best["validation_score"] == max(metrics["retrieval"]["asymmetric"]["map"] for metrics in scored)
    assert load_recipe(out / "best.yaml").phases["distill"].lr == best["settings"]["phases.distill.lr"]
    assert "relational_ss" not in (out / "best.yaml").read_text()
    assert run(out / "best.yaml", tmp_path / "best")["scored_on"] == "test"


def test_tune_refuses_a_teacher_that_saw_its_validation_classes(recipe, finished, tmp_path):
    overrides = {
        "teacher.weights": finished / "teacher",
        "tune": {"ranges": {"phases.distill.batch": {"choices": [2, 4]}}},
    }
    with pytest.raises(DistillkitError, match="trained on the validation images"):
        tune(recipe, tmp_path, overrides)


def test_tune_keeps_the_multi_head_weights_summing_to_one(copies_recipe, tmp_path):
    best = tune(copies_recipe, tmp_path, trials=1)["settings"]
    assert sum(value for key, value in best.items() if not key.endswith("temperature")) == pytest.approx(1)
