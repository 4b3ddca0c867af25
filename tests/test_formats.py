"""What each format version stored must keep opening. The fixtures are never regenerated; a new version adds its own."""

import json
import tarfile
from pathlib import Path

import numpy as np
import pytest

from distillkit import DistillkitError, Index, evaluate, index, load_model, run


def unpack(version, folder):
    with tarfile.open(Path(__file__).parent / "fixtures" / f"format-{version}.tar.xz") as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)  # Python has it from 3.11.4
        archive.extractall(folder)
    return folder


@pytest.fixture
def stored(tmp_path):
    return unpack(1, tmp_path)


@pytest.mark.parametrize(
    ("version", "models", "photo"),
    [(1, ("run/student", "student.onnx"), "photos/class0/0.png"), (2, ("model", "model.onnx"), "photo.png")],
)
def test_models_give_the_embeddings_that_they_gave(tmp_path, version, models, photo):
    expected = json.loads((unpack(version, tmp_path) / "expected.json").read_text())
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
    assert Index(stored / "index").search(query)[0]["matches"][0]["path"] == "class1/2.png"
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
