"""What each format version stored must keep opening. The fixtures are never regenerated; a new version adds its own."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from distillkit import DistillkitError, Index, evaluate, index, load_model, run


@pytest.fixture
def stored(tmp_path):
    shutil.unpack_archive(Path(__file__).parent / "fixtures" / "format-1.tar.xz", tmp_path, filter="data")
    return tmp_path


def test_models_give_the_embeddings_that_they_gave(stored):
    expected = json.loads((stored / "expected.json").read_text())
    for name in ("run/student", "student.onnx"):
        np.testing.assert_allclose(
            load_model(stored / name, "cpu").embed(stored / "photos/class0/0.png")[0], expected, atol=1e-4
        )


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
