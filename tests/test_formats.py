"""What each format version stored must keep opening. The fixtures are never regenerated; a new version adds its own."""

import json
import shutil
import tarfile
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from helpers import picture, read_log, snapshot

from distillkit import DistillkitError, Index, compare, evaluate, index, load_image, load_model, run
from distillkit.files import file_digest
from distillkit.models.saved import load_encoder
from distillkit.search.layout import read_description
from distillkit.search.store import Store
from distillkit.verification.features import Features
from distillkit.verification.geometry import locate
from distillkit.verification.picture import Picture, moved


def unpack(name, folder):
    with tarfile.open(Path(__file__).parent / "fixtures" / f"{name}.tar.xz") as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)  # Python has it from 3.11.4
        archive.extractall(folder)
    return folder


@pytest.fixture
def stored(tmp_path):
    return unpack("format-1", tmp_path)


@pytest.mark.parametrize(
    ("version", "models", "photo"),
    [
        (1, ("run/student", "student.onnx"), "photos/class0/0.png"),
        (2, ("model", "model.onnx"), "photo.png"),
        (5, ("model", "model.onnx"), "photo.png"),
        (6, ("model", "model.onnx"), "photo.png"),
    ],
)
def test_models_give_the_embeddings_that_they_gave(tmp_path, version, models, photo):
    expected = json.loads((unpack(f"format-{version}", tmp_path) / "expected.json").read_text())
    for name in models:
        np.testing.assert_allclose(load_model(tmp_path / name, "cpu").embed(tmp_path / photo)[0], expected, atol=1e-4)


def test_a_run_whose_recipe_has_moved_on_points_to_its_own(stored):
    overrides = {"data.root": stored / "photos", "student.weights": stored / "start", "phases.learn.steps": 3}
    with pytest.raises(DistillkitError, match=r"give .*recipe\.yaml as the recipe"):
        run(stored / "run/recipe.yaml", stored / "run", overrides)


def test_a_run_is_scored_again_and_resumes_from_its_checkpoint(stored):
    metrics, data = json.loads((stored / "run/metrics.json").read_text()), {"data.root": stored / "photos"}
    assert evaluate(stored / "run", data)["retrieval"]["student"] == pytest.approx(metrics["retrieval"]["student"])
    (stored / "run/metrics.json").unlink()
    resumed = run(stored / "run/recipe.yaml", stored / "run", data | {"student.weights": stored / "start"})
    assert resumed["phases"] == metrics["phases"]


def test_an_index_answers_and_grows(stored):
    query = stored / "photos/class1/2.png"
    assert Index(stored / "index").search(query, verify=False)[0]["matches"][0]["path"] == "class1/2.png"
    [result] = Index(stored / "index").search(query)  # its rows were imported, and name no files
    assert (result["status"], result["nearest"]["path"]) == ("unverified", "class1/2.png")
    assert index(stored / "run/student", query, stored / "index")["entries"] == 19


@pytest.mark.parametrize(
    ("file", "opener"),
    [("run/student/model.json", load_model), ("run/run.json", evaluate), ("index/index.json", Index)],
)
def test_a_newer_format_is_refused(stored, file, opener):
    path = stored / file
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 99}))
    with pytest.raises(DistillkitError, match=r"format version 99.*upgrade"):
        opener(path.parent)


@pytest.fixture(params=["release-0.2.0", "release-0.3.0", "release-0.4.0"])
def project(request, tmp_path):
    """A project that has moved, with a teacher and a loss of its own, and two photos that 0.2.0 passed over."""
    return unpack(request.param, tmp_path)


@pytest.fixture
def old_project(tmp_path):
    return unpack("release-0.2.0", tmp_path)


def test_a_projects_models_and_index_open_once_their_code_is_trusted(project):
    expected, photo = json.loads((project / "expected.json").read_text()), project / "photos/class0/0.png"
    for role in expected:
        found = load_model(project / "finished" / role, trust_code=project / "mine.py").embed(photo)[0]
        np.testing.assert_allclose(found, expected[role], atol=1e-4)
    with pytest.raises(DistillkitError, match="--trust-code"):
        Index(project / "index")
    (result,) = Index(project / "index", trust_code=project / "mine.py").search(project / "photos/class2/1.png")
    assert result["matches"][0]["path"].endswith("1.png") and result["matches"][0]["score"] > 0.9999
    assert "size_mismatch" not in Index(project / "index", project / "finished/student").search(photo)[0]


def test_an_interrupted_run_resumes_on_its_own_list_of_images(project):
    expected = json.loads((project / "finished/metrics.json").read_text())
    metrics = run(project / "recipe.yaml", project / "interrupted")
    assert [line["resumed_at"] for line in read_log(project / "interrupted") if "resumed_at" in line] == [2]
    for key in ("train_images", "test_images", "unreadable"):
        assert metrics["data"][key] == expected["data"][key]
    found, wanted = (load_encoder(project / name / "student").state_dict() for name in ("interrupted", "finished"))
    for name in wanted:
        np.testing.assert_allclose(found[name], wanted[name], atol=1e-4)
    assert not list(project.rglob("*.kept-*"))


@pytest.mark.parametrize("step", [2, 9])
def test_a_run_resumes_within_and_after_its_zoom_trial_with_its_best_weights(tmp_path, step):
    """Its student came with a background, and its best weights are from before the interruption."""
    folder = unpack("release-0.2.0-zoom", tmp_path)
    expected = json.loads((folder / "finished/metrics.json").read_text())["phases"]["distill"]
    found = run(folder / "recipe.yaml", folder / f"stopped-{step}")["phases"]["distill"]
    assert [line["resumed_at"] for line in read_log(folder / f"stopped-{step}") if "resumed_at" in line] == [step]
    assert (found["kept_step"], found["zoom"]) == (expected["kept_step"], expected["zoom"])
    assert found["validation"] == pytest.approx(expected["validation"])
    losses = (
        [line["loss"] for line in read_log(folder / name) if "loss" in line] for name in (f"stopped-{step}", "finished")
    )
    assert next(losses) == pytest.approx(next(losses), rel=1e-3)
    ours, theirs = (load_model(folder / name / "student").embed(picture(1)) for name in (f"stopped-{step}", "finished"))
    np.testing.assert_allclose(ours, theirs, atol=1e-4)


def test_a_whitened_model_keeps_its_embeddings_background_and_fingerprint(tmp_path):
    folder = unpack("release-0.2.0-zoom", tmp_path)
    expected, model = json.loads((folder / "expected.json").read_text()), load_model(folder / "start")
    np.testing.assert_allclose(model.embed(folder / "photos/class0/0.png")[0], expected["embedding"], atol=1e-4)
    assert model.background.tolist() == expected["background"]
    assert model.spec.space.endswith(load_encoder(folder / "start").fingerprint()[:12])


def test_an_older_model_is_a_copy_detector_if_it_has_a_background(tmp_path):
    assert load_model(unpack("release-0.2.0-zoom", tmp_path / "a") / "start").detects_copies
    assert not load_model(unpack("format-5", tmp_path / "b") / "model.onnx").detects_copies
    assert load_model(unpack("format-6", tmp_path / "c") / "model.onnx").detects_copies


def test_an_index_keeps_its_features(tmp_path):
    """They still decode, and still find their photo in a crop."""
    folder = unpack("format-6", tmp_path)
    with closing(Store(folder / "index", read_description(folder / "index"))) as store:
        stored = Features.from_bytes(store.features(file_digest(folder / "photo.png")))
    crop = Picture(load_image(folder / "photo.png").crop((0, 0, 96, 128)))
    np.testing.assert_allclose(moved([[0.75, 1]], locate(Features.of(crop), stored)), [[1, 1]], atol=0.02)


def test_plugins_keep_their_tensors_and_their_state(tmp_path):
    project = unpack("release-0.4.0", tmp_path)
    expected = json.loads((project / "with-plugins.json").read_text())
    model = load_model(project / "with-plugins", trust_code=project / "mine.py")
    np.testing.assert_allclose(model.embed(project / "photos/class0/0.png")[0], expected["embedding"], atol=1e-4)
    assert model.background.tolist() == expected["background"]
    assert run(project / "recipe.yaml", project / "interrupted")["phases"]["distill"]["counted"] == 4


def test_a_finished_run_stays_as_it_is_and_is_scored_again_on_its_own_split(project):
    folder = project / "finished"
    expected, before = json.loads((folder / "metrics.json").read_text()), snapshot(folder)
    assert run(project / "recipe.yaml", folder) == expected and snapshot(folder).items() >= before.items()
    again = evaluate(folder, {"data.root": project / "photos"}, trust_code=project / "mine.py")
    assert again["retrieval"]["asymmetric"] == pytest.approx(expected["retrieval"]["asymmetric"])


@pytest.mark.parametrize("marker", ["whole", "damaged"])
def test_overwriting_a_run_that_has_no_ledger_spares_the_users_files(old_project, marker):
    folder = old_project / "finished"
    noted = (folder / "evaluations/1.json").read_text().replace("{", '{\n  "note": 1,', 1)
    mine = {
        folder / "evaluations/2.json": noted,
        folder / "teacher/notes.txt": "mine",
        folder / "recipe.yaml": "# mine",
    }
    for path, text in mine.items():
        path.write_text(text)
    if marker == "damaged":
        (folder / "run.json").write_text('{"form')
    metrics = run(old_project / "recipe.yaml", folder, {"seed": 1}, overwrite=True)
    assert metrics["data"]["train_images"] + metrics["data"]["test_images"] == 20
    assert all(path.read_text() == text for path, text in mine.items())
    assert not (folder / "evaluations/1.json").exists()


def test_an_old_comparison_is_scored_by_todays_rules_without_training(old_project):
    table = old_project / "comparison/results.md"
    table.write_text(notes := table.read_text() + "my notes")
    (old,) = (old_project / "comparison/runs/recipe").iterdir()
    weights = (old / "student/model.safetensors").read_bytes()
    (row,) = compare(old_project / "recipe.yaml", old_project / "comparison", seeds=1)["rows"]
    assert row["runs"] == {0: str(old)} and (old / "student/model.safetensors").read_bytes() == weights
    assert json.loads((old / "metrics.json").read_text())["scoring"] == 2
    assert table.with_name("results.md.kept-1").read_text() == notes


def test_an_index_that_has_every_photo_twice_is_mended(old_project):
    model, code, folder = old_project / "finished/teacher", old_project / "mine.py", old_project / "index"
    assert len(Index(folder, trust_code=code)) == 6
    assert index(model, old_project / "after", folder, trust_code=code)["entries"] == 3
    shutil.rmtree(old_project / "photos/class0")
    index(old_project / "finished/student", old_project / "photos", folder, overwrite=True)
    assert not (folder / "model").exists() and not (folder / "entries.sqlite").exists()


def test_a_failed_overwrite_by_an_export_leaves_an_old_index_whole(stored):
    (stored / "bad.jpg").write_bytes(b"junk")
    before = snapshot(stored / "index")
    with pytest.raises(DistillkitError, match="none of the images"):
        index(stored / "student.onnx", stored / "bad.jpg", stored / "index", overwrite=True)
    assert snapshot(stored / "index").items() >= before.items()
    [result] = Index(stored / "index").search(stored / "photos/class1/2.png", verify=False)
    assert result["matches"][0]["path"] == "class1/2.png"
