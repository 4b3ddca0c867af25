import json
import os
import shutil
import socket
from pathlib import Path

import pytest
import torch
from helpers import PLUGINS, after_each_step, cli, docs_code, python, read_log, snapshot, write_yaml
from safetensors.torch import load_file

from distillkit import DistillkitError, run
from distillkit.errors import Interrupted
from distillkit.experiments.run import run_setup
from distillkit.experiments.setup import Setup, load_recipe
from distillkit.ledger import claim_folder

TROUBLE = {"phases.distill.losses.trouble.type": f"{PLUGINS}:Trouble"}
EVERY_STEP = {"runtime.checkpoint_seconds": 0}
JOINT = {"learn": ["teacher", "student"], "losses": {"multi_head": {"feature_dim": 8}}, "batch": 5, "lr": 1e-3}


def weights(folder):
    return [(folder / role / "model.safetensors").read_bytes() for role in ("teacher", "student")]


def three_phases(recipe, tmp_path, steps, optimizer="adamw"):
    phases = {
        "teacher": {"steps": steps, "validations": 2},
        "distill": {"steps": steps, "reuse": 2, "losses": {"queue": {"type": f"{PLUGINS}:Queue"}}},
        "joint": JOINT | {"steps": steps, "optimizer": optimizer},
    }
    return write_yaml(tmp_path / "long.yaml", {"extends": str(recipe), "data": {"val_fraction": 0.3}, "phases": phases})


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_run_killed_again_and_again_ends_bit_identical(recipe, tmp_path, cold_cache):
    long, out = three_phases(recipe, tmp_path, 30, "muon"), tmp_path / "killed"
    watched = os.pathsep.join(map(str, (out, cold_cache / "arrays")))
    one_thread = {"OMP_NUM_THREADS": "1"}  # OpenMP's threads do not survive a fork
    result = python(
        Path(__file__).with_name("killer.py"),
        watched,
        "run",
        long,
        "--out",
        out,
        "runtime.checkpoint_seconds=0",
        env=one_thread,
    )
    outcome = json.loads(result.stdout.splitlines()[-1])
    assert outcome["exit"] == 0 and outcome["kills"] >= 20, result.stderr
    shutil.rmtree(cold_cache)
    assert python("-m", "distillkit", "run", long, "--out", tmp_path / "calm", env=one_thread).returncode == 0
    assert weights(out) == weights(tmp_path / "calm")
    lines = read_log(out)
    assert {line["phase"] for line in lines if "resumed_at" in line} == {"teacher", "distill", "joint"}
    assert [line["loss"] for line in lines if "loss" in line] == [line["loss"] for line in read_log(tmp_path / "calm")]
    assert not list(out.rglob("*.partial"))


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
def test_a_signal_writes_a_checkpoint(recipe, finished, tmp_path, monkeypatch, name):
    monkeypatch.setenv("TROUBLE", f"{name}@1")
    with pytest.raises(Interrupted, match=name):
        run(recipe, tmp_path, TROUBLE)
    run(recipe, tmp_path, TROUBLE | {"runtime.workers": 0})
    assert [line["resumed_at"] for line in read_log(tmp_path) if "resumed_at" in line] == [2]
    assert weights(tmp_path) == weights(finished)


def test_a_non_finite_loss_stops_with_the_last_good_checkpoint(recipe, finished, tmp_path, monkeypatch):
    monkeypatch.setenv("TROUBLE", "nan@2")
    with pytest.raises(DistillkitError, match=r"non-finite loss in the phase distill, step 3: trouble = nan"):
        run(recipe, tmp_path, TROUBLE | EVERY_STEP)
    monkeypatch.delenv("TROUBLE")
    run(recipe, tmp_path, TROUBLE)
    assert weights(tmp_path) == weights(finished)


def test_a_full_disk_stops_with_the_last_good_checkpoint(recipe, finished, tmp_path):
    resource = pytest.importorskip("resource")
    before, calls = resource.getrlimit(resource.RLIMIT_FSIZE), []

    def fill_disk(loop):
        calls.append(loop.step)
        if len(calls) == 5:
            resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, before[1]))

    try:
        with pytest.raises(DistillkitError, match=r"cannot write .*checkpoint\.pt: File too large"):
            run_setup(Setup(load_recipe(recipe, EVERY_STEP)), tmp_path, watchers=after_each_step(fill_disk))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    run(recipe, tmp_path)
    assert weights(tmp_path) == weights(finished) and any(line.get("resumed_at") == 1 for line in read_log(tmp_path))


@pytest.mark.parametrize("side", ["train", "test"])
def test_an_image_that_breaks_during_the_run_is_left_out(recipe, photos, tmp_path, monkeypatch, side):
    overrides = TROUBLE | {"data.root": shutil.copytree(photos, tmp_path / "photos"), "phases.distill.steps": 18}
    dataset = Setup(load_recipe(recipe, overrides)).data.splits
    victim = (dataset.train if side == "train" else dataset.test.items)[0].key
    monkeypatch.setenv("TROUBLE", f"{victim}@0")
    metrics = run(recipe, tmp_path / "run", overrides)
    assert list(metrics["data"]["unreadable_files"]) == [victim]
    assert (metrics["phases"]["distill"]["views"] < 18 * 5 * 3) == (side == "train")
    assert metrics["data"]["queries"] == (15 if side == "train" else 14)


def test_a_finished_run_is_left_alone_and_a_different_one_refused(recipe, photos, tmp_path):
    plugin, root = Path(shutil.copy(PLUGINS, tmp_path)), shutil.copytree(photos, tmp_path / "photos")
    same, out = {"phases.distill.losses.mine.type": f"{plugin}:Sharper", "data.root": root}, tmp_path / "run"
    metrics, before = run(recipe, out, same), snapshot(out)
    assert run(recipe, out, same | {"runtime.workers": 1, "data.root": photos}) == metrics
    with pytest.raises(DistillkitError, match=r"phases\.distill\.lr: 0\.001 -> 0\.5"):
        run(recipe, out, same | {"phases.distill.lr": 0.5})
    next(root.rglob("*.png")).unlink()
    plugin.write_text(plugin.read_text().replace("= 2.0", "= 3.0"))
    with pytest.raises(DistillkitError, match=r"(?s)images\.(train|test): .*plugin source\.distill\.mine"):
        run(recipe, out, same)
    assert snapshot(out) == before
    (out / "notes.txt").write_text("mine")
    assert run(recipe, out, same, overwrite=True) != metrics and (out / "notes.txt").exists()


def test_other_starting_weights_are_refused(recipe, finished, tmp_path):
    start = {"teacher.weights": shutil.copytree(finished / "teacher", tmp_path / "start")}
    run(recipe, tmp_path / "run", start)
    shutil.copy(finished / "student/model.safetensors", tmp_path / "start")
    with pytest.raises(DistillkitError, match=r"starting weights\.teacher"):
        run(recipe, tmp_path / "run", start)
    with pytest.raises(DistillkitError, match="which it starts from"):
        run(recipe, tmp_path / "run", {"teacher.weights": tmp_path / "run/teacher"}, overwrite=True)


def test_two_runs_cannot_share_a_folder(recipe, tmp_path):
    with claim_folder(tmp_path, "run.json", False):
        assert "another process is writing" in cli("run", recipe, "--out", tmp_path).stderr


def torchrun(*arguments, **options):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = "--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"
    return python(
        "-m", "torch.distributed.run", "--nproc-per-node=2", *address, "-m", "distillkit", *arguments, **options
    )


def assert_same_run(found, expected):
    ours, theirs = ([line for line in read_log(folder) if "loss" in line] for folder in (found, expected))
    assert len(ours) == len(theirs)
    for line, wanted in zip(ours, theirs):
        assert line | {"seconds": 0, "phase": 0} == pytest.approx(
            wanted | {"seconds": 0, "phase": 0}, rel=5e-3, abs=1e-6
        )
    torch.testing.assert_close(
        *(load_file(f / "student/model.safetensors") for f in (found, expected)), atol=2e-3, rtol=0
    )
    ours, theirs = (json.loads((folder / "metrics.json").read_text()) for folder in (found, expected))
    assert ours["data"] == theirs["data"]
    assert ours["retrieval"]["asymmetric"]["map"] == pytest.approx(theirs["retrieval"]["asymmetric"]["map"], abs=0.01)


def test_two_processes_match_one(recipe, tmp_path):
    long = three_phases(recipe, tmp_path, 3)
    result = torchrun("run", long, "--out", tmp_path / "two")
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("Scores in %") == 1
    run(long, tmp_path / "one")
    assert_same_run(tmp_path / "two", tmp_path / "one")


def test_two_ranks_share_a_dataset_and_plugins_and_stop_together(recipe, photos, tmp_path):
    (code := tmp_path / "mine.py").write_text(
        docs_code("plugins.md", "class AttentionPool")
        + "import distillkit, numpy, torchvision\n"
        + f"def photos(): return torchvision.datasets.ImageFolder({str(photos)!r}, numpy.array)\n"
        + "class Stop(distillkit.Callback):\n"
        + "    def after_step(self, loop):\n        if loop.step == 2 and loop.is_main_process: loop.stop()"
    )
    overrides = {
        "data.dataset": f"{code}:photos",
        "student.pool": f"{code}:AttentionPool",
        "phases.distill.callbacks.stop.type": f"{code}:Stop",
        "phases.distill.views.steps.affine": {"type": "kornia.augmentation:RandomAffine", "degrees": 20},
        "runtime.log_to": ["tensorboard"],
    }
    arguments = (f"{key}={json.dumps(value)}" for key, value in overrides.items())
    result = torchrun("run", recipe, *arguments, "--out", tmp_path / "two")
    assert result.returncode == 0, result.stderr
    assert run(recipe, tmp_path / "one", overrides)["phases"]["distill"]["steps"] == 2
    assert_same_run(tmp_path / "two", tmp_path / "one")
    assert len(list((tmp_path / "two/tensorboard").iterdir())) == 1


def test_a_run_resumes_on_another_number_of_processes(recipe, tmp_path, monkeypatch):
    run(recipe, tmp_path / "one", TROUBLE)
    monkeypatch.setenv("TROUBLE", "SIGTERM@1")
    with pytest.raises(Interrupted):
        run(recipe, tmp_path / "mixed", TROUBLE)
    result = torchrun("run", recipe, *map("=".join, TROUBLE.items()), "--out", tmp_path / "mixed")
    assert result.returncode == 0, result.stderr
    assert_same_run(tmp_path / "mixed", tmp_path / "one")
