"""Nothing of the user's is lost, and no damaged file of ours stops or misleads."""

import json
import shutil
from pathlib import Path

import pytest
from helpers import AML, PLUGINS, class_folders, cli, read_log, snapshot, write_yaml, zero_a_block

from distillkit import DistillkitError, compare, evaluate, load_model, run, tune
from distillkit.errors import Interrupted

QUICK = {"phases.teacher": None, "phases.distill.steps": 1}
RANGES = {"tune": {"ranges": {"phases.distill.lr": {"low": 1e-4, "high": 0.1}}}}


@pytest.fixture
def folder(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


def put(path, text="mine"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def test_a_run_in_the_photo_folder_keeps_the_photos_and_the_recipe(tmp_path):
    class_folders(tmp_path)
    for number, name in enumerate(("teacher", "student", "untrained", "evaluations")):
        (tmp_path / f"class{number}").rename(tmp_path / name)
    recipe = write_yaml(tmp_path / "recipe.yaml", AML | {"data": {"root": "."}})
    before = snapshot(tmp_path)
    for seed in (0, 1):
        metrics = run(recipe, tmp_path, QUICK | {"seed": seed}, overwrite=True)
        assert evaluate(tmp_path)["retrieval"] == metrics["retrieval"]
    assert snapshot(tmp_path).items() >= before.items()
    assert [path.name for path in tmp_path.glob("evaluations/*.json")] == ["1.json"]
    assert "seed: 1" in (tmp_path / "recipe.resolved.yaml").read_text()


def test_overwrite_keeps_what_was_added_or_edited(recipe, folder):
    evaluate(folder)
    for name in (
        "evaluations/2.json",
        "teacher/notes.txt",
        ".draft.partial",
        "report.html",
        "log.jsonl",
        "recipe.yaml",
    ):
        put(folder / name)
    run(recipe, folder, QUICK, overwrite=True)
    kept = {path.relative_to(folder).as_posix() for path, data in snapshot(folder).items() if data == b"mine"}
    assert kept == {
        *("evaluations/2.json", "teacher/notes.txt", ".draft.partial", "recipe.yaml"),
        *("report.html.kept-1", "log.jsonl.kept-1"),
    }
    assert not (folder / "evaluations/1.json").exists()


@pytest.mark.parametrize(
    "name", ["run.json", "metrics.json", "checkpoint.pt", "log.jsonl", "student/model.json", "teacher", ".lock"]
)
def test_even_overwrite_replaces_no_strangers_file(recipe, tmp_path, name):
    put(tmp_path / name, text := '{"format": 1}')
    with pytest.raises(DistillkitError, match="did not write"):
        run(recipe, tmp_path, overwrite=True)
    assert (tmp_path / name).read_text() == text


def test_a_model_that_was_moved_and_linked_back_is_not_deleted(recipe, folder, tmp_path):
    (folder / "teacher").symlink_to((folder / "teacher").rename(tmp_path / "keep"))
    before = snapshot(tmp_path)
    with pytest.raises(DistillkitError, match="did not write"):
        run(recipe, folder, QUICK, overwrite=True)
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("marker", ["comparison.json", "tuning.json"])
def test_a_file_with_our_markers_name_does_not_make_a_folder_ours(recipe, tmp_path, marker, overwrite):
    put(tmp_path / marker, json.dumps({"format": 1}, indent=2) + "\n")
    put(tmp_path / "results.csv"), put(tmp_path / "best.yaml"), put(tmp_path / "trials/0/notes.txt")
    before, command = snapshot(tmp_path), compare if marker == "comparison.json" else tune
    with pytest.raises(DistillkitError, match="did not write"):
        command(recipe, tmp_path, RANGES, overwrite=overwrite)
    assert snapshot(tmp_path) == before


def test_compare_and_tune_keep_edited_results_and_added_files(recipe, tmp_path):
    compare(recipe, tmp_path / "compared", QUICK, seeds=1)
    put(tmp_path / "compared/results.csv")
    compare(recipe, tmp_path / "compared", QUICK, seeds=1)
    assert [path.read_text() for path in tmp_path.rglob("*.kept-*")] == ["mine"]
    tuned = tmp_path / "tuned"
    tune(recipe, tuned, QUICK | RANGES, trials=2)
    put(tuned / "trials/0/student/notes.txt"), put(tuned / "best.yaml")
    tune(recipe, tuned, QUICK | RANGES | {"seed": 1}, trials=1, overwrite=True)
    assert (tuned / "trials/0/student/notes.txt").exists() and (tuned / "best.yaml.kept-1").read_text() == "mine"
    assert (tuned / "trials/0/metrics.json").exists() and not (tuned / "trials/1").exists()
    put(tuned / "study.sqlite", "junk" * 99)
    with pytest.raises(DistillkitError, match=r"study\.sqlite is damaged"):
        tune(recipe, tuned, QUICK | RANGES | {"seed": 1}, trials=1)
    assert tune(recipe, tuned, QUICK | RANGES | {"seed": 1}, trials=1, overwrite=True)["validation_score"] > 0


def test_a_run_that_was_copied_without_hidden_files_is_still_ours(recipe, folder):
    (folder / ".distillkit-files").unlink()
    assert run(recipe, folder, QUICK, overwrite=True)["phases"]["distill"]["steps"] == 1
    assert not list(folder.rglob("*.kept-*")) and not (folder / "recipe.resolved.yaml").exists()


def test_truncated_scores_are_made_again_and_never_by_training(recipe, folder):
    text = (folder / "metrics.json").read_text()
    put(folder / "metrics.json", text[:200])
    assert run(recipe, folder)["retrieval"] == json.loads(text)["retrieval"]
    put(folder / "metrics.json", text[:200]), (folder / "checkpoint.pt").unlink()
    with pytest.raises(DistillkitError, match=r"metrics\.json is damaged"):
        run(recipe, folder)


@pytest.mark.parametrize("text", ["", '{"format": 2, "ident', '{"format": 2}', "[]"])
def test_a_damaged_marker_needs_overwrite(recipe, folder, text):
    put(folder / "run.json", text)
    assert "--overwrite" in cli("run", recipe, "--out", folder).stderr
    assert run(recipe, folder, QUICK, overwrite=True)["phases"]["distill"]["steps"] == 1


def test_damaged_weights_are_refused_and_made_again(recipe, folder):
    weights = (path := folder / "student/model.safetensors").read_bytes()
    zero_a_block(path)
    with pytest.raises(DistillkitError, match="checksum"):
        load_model(folder / "student")
    run(recipe, folder)
    assert path.read_bytes() == weights
    path.unlink()
    run(recipe, folder, overwrite=True)
    assert path.read_bytes() == weights


@pytest.fixture
def interrupted(recipe, tmp_path, monkeypatch):
    overrides = {"phases.distill.losses.trouble.type": f"{PLUGINS}:Trouble"}
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setenv("TROUBLE", "SIGINT@1")
        run(recipe, tmp_path, overrides)
    return overrides


def test_a_damaged_checkpoint_is_refused(recipe, tmp_path, interrupted):
    zero_a_block(tmp_path / "checkpoint.pt")
    with pytest.raises(DistillkitError, match=r"checkpoint\.pt is damaged"):
        run(recipe, tmp_path, interrupted)
    run(recipe, tmp_path, interrupted, overwrite=True)
    assert not any("resumed_at" in line for line in read_log(tmp_path))


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux")
def test_resuming_keeps_no_file_mapped(recipe, tmp_path, interrupted, monkeypatch):
    mapped, replace = [], Path.replace
    monkeypatch.setattr(
        Path,
        "replace",
        lambda *paths: mapped.append(str(tmp_path) in Path("/proc/self/maps").read_text()) or replace(*paths),
    )
    run(recipe, tmp_path, interrupted)
    assert mapped and not any(mapped)


@pytest.mark.parametrize(
    ("command", "name"), [("export", "x.tflite"), ("export", "x.pt"), ("embed", "x.npy"), ("embed", "photo.jpg")]
)
def test_a_file_is_not_written_under_another_formats_name(finished, photos, tmp_path, command, name):
    images = [photos] if command == "embed" else []
    result = cli(command, finished / "student", *images, "--out", tmp_path / name, "--overwrite")
    assert "this command writes" in result.stderr and not list(tmp_path.iterdir())
