"""Each tracker's own client, offline."""

import json
import shutil

import pytest
from helpers import PLUGINS, cli, read_log, snapshot
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from distillkit import DistillkitError, run
from distillkit.errors import Interrupted
from distillkit.training import trackers

TROUBLE = {"phases.distill.losses.trouble.type": f"{PLUGINS}:Trouble"}


@pytest.fixture
def resumed(recipe, tmp_path, monkeypatch):
    """Runs with a tracker, in two goes, and gives the metrics and the student's losses by step."""

    def run_with(name):
        overrides = TROUBLE | {"runtime.log_to": [name]}
        with monkeypatch.context() as patch, pytest.raises(Interrupted):
            patch.setenv("TROUBLE", "SIGINT@1")
            run(recipe, tmp_path / "run", overrides)
        metrics, lines = run(recipe, tmp_path / "run", overrides), read_log(tmp_path / "run")
        return metrics, [
            (x["step"], pytest.approx(x["loss"])) for x in lines if x["phase"] == "distill" and "loss" in x
        ]

    return run_with


def test_tensorboard(resumed, recipe, tmp_path):
    metrics, losses = resumed("tensorboard")
    events = EventAccumulator(str(tmp_path / "run/tensorboard")).Reload()
    assert [(event.step, event.value) for event in events.Scalars("distill/loss")] == losses and len(losses) == 4
    assert len(events.Scalars("teacher/triplet")) == 3
    assert events.Scalars("retrieval/asymmetric.map")[0].value == pytest.approx(
        metrics["retrieval"]["asymmetric"]["map"]
    )
    (mine := tmp_path / "run/tensorboard/events.out.tfevents.mine").write_text("mine")
    run(recipe, tmp_path / "run", {"seed": 1}, overwrite=True)
    assert list(mine.parent.iterdir()) == [mine]


def test_a_tracker_that_is_added_to_a_finished_run_gets_its_log_once(recipe, finished, tmp_path):
    folder = shutil.copytree(finished, tmp_path / "run")
    run(recipe, folder, {"runtime.log_to": ["tensorboard"]})
    before = snapshot(folder)
    run(recipe, folder, {"runtime.log_to": ["tensorboard"]})
    events = EventAccumulator(str(folder / "tensorboard")).Reload()
    assert len(events.Scalars("distill/loss")) == 4 and snapshot(folder) == before


def test_mlflow(resumed, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    monkeypatch.chdir(tmp_path)
    import mlflow

    metrics, losses = resumed("mlflow")
    (found,) = (client := mlflow.MlflowClient()).search_runs(["0"])
    assert [
        (point.step, point.value) for point in client.get_metric_history(found.info.run_id, "distill/loss")
    ] == losses
    assert found.data.metrics["retrieval/asymmetric.map"] == metrics["retrieval"]["asymmetric"]["map"]
    assert (found.info.status, found.data.params["phases.distill.lr"]) == ("FINISHED", "0.001")


def test_wandb(resumed, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    import wandb

    sent, log = [], wandb.sdk.wandb_run.Run.log
    monkeypatch.setattr(wandb.sdk.wandb_run.Run, "log", lambda self, values: sent.append(values) or log(self, values))
    metrics, losses = resumed("wandb")
    wandb.teardown()
    assert [(values["distill/step"], values["distill/loss"]) for values in sent if "distill/loss" in values] == losses
    run_id = json.loads((tmp_path / "run/trackers.json").read_text())["wandb"]
    stored = b"".join(path.read_bytes() for path in tmp_path.glob(f"wandb/offline-*/run-{run_id}.wandb"))
    assert b"teacher/triplet" in stored and str(metrics["retrieval"]["asymmetric"]["map"]).encode() in stored


def test_a_missing_client_is_named_before_any_work(recipe, tmp_path, monkeypatch):
    monkeypatch.setattr(trackers, "find_spec", lambda _: None)
    assert "pip install '.[wandb]'" in cli("run", recipe, "runtime.log_to=[wandb]", "--out", tmp_path / "run").stderr
    assert not (tmp_path / "run").exists()
    with pytest.raises(DistillkitError, match="did you mean 'tensorboard'"):
        run(recipe, tmp_path / "run", {"runtime.log_to": ["tensorbord"]})


def test_a_tracker_that_fails_costs_no_run(recipe, tmp_path, monkeypatch):
    monkeypatch.setattr(trackers.TensorBoard, "write", lambda *_: 1 / 0)
    result = cli("run", recipe, "runtime.log_to=[tensorboard]", "--out", tmp_path)
    assert result.exit_code == 0 and result.stderr.count("going on without tensorboard") == 1
