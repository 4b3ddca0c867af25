"""Scores mean what they say."""

import json
import shutil

import pytest
from helpers import class_folders, cli, flat_folder, write_yaml

from distillkit import DistillkitError, compare, evaluate, load_model, retrieval_metrics, run, tune
from distillkit.models.torch_model import TorchModel
from distillkit.recipe.schema import Data
from distillkit.report.comparison import RowResults, comparison_table, summarise
from distillkit.tasks.splits import load_splits


@pytest.mark.parametrize("size", [24, 48])
def test_the_baselines_get_the_students_framing(recipe, photos, tmp_path, size):
    metrics = run(recipe, tmp_path, {"student": {"size": size, "zoom": 2}})
    items = load_splits(Data(root=photos)).test.items
    paths, labels = [item.key for item in items], [item.label for item in items]
    teacher = load_model(tmp_path / "teacher")
    zoomed = TorchModel(teacher.encoder.variant(teacher.spec.preprocessed(size=size, crop_fraction=0.875 / 2)))
    expected = retrieval_metrics(zoomed.embed(paths), labels, teacher.embed(paths), labels, same_images=True)
    assert metrics["retrieval"]["naive"]["map"] == pytest.approx(expected["map"])
    assert load_model(tmp_path / "untrained").spec.preprocessing.crop_fraction == 0.875 / 2


def test_the_untrained_copy_detector_is_whitened_and_normalised_too(finished_copies):
    student, untrained = (load_model(finished_copies / role) for role in ("student", "untrained"))
    assert untrained.spec.extra_stages == (2, 3) and untrained.background.shape == student.background.shape


def test_a_whitened_student_is_not_scored_against_the_teachers_gallery(recipe, tmp_path):
    losses = {"absolute": None, "relational_ts": None}
    metrics = run(recipe, tmp_path, {"student.whiten": 16, "phases.distill.losses": losses})
    assert "asymmetric" not in metrics["retrieval"] and "asymmetric" not in evaluate(tmp_path)["retrieval"]


def test_evaluate_leaves_out_only_the_training_photo(finished, photos, tmp_path):
    folder, other = shutil.copytree(finished, tmp_path / "run"), class_folders(tmp_path / "other", first=50)
    clean = evaluate(folder, {"data.root": other})
    shutil.copy(load_splits(Data(root=photos)).train[0].key, other / "class50/seen.png")
    found = evaluate(folder, {"data.root": other})
    assert found["retrieval"] == clean["retrieval"]
    assert (found["data"]["queries"], found["data"]["trained_on_left_out"]) == (40, 1)
    assert evaluate(folder, {"data.test_fraction": 1})["data"]["queries"] == 15
    moved = evaluate(folder, {"data.root": shutil.copytree(photos, tmp_path / "moved")})
    assert moved["retrieval"] == json.loads((folder / "metrics.json").read_text())["retrieval"]


def test_evaluate_leaves_a_training_original_out_of_new_ones(finished_copies, originals, tmp_path):
    folder, other = shutil.copytree(finished_copies, tmp_path / "run"), flat_folder(tmp_path / "other", 10, 500)
    shutil.copy(load_splits(Data(layout="copies", root=originals)).train[0].key, other / "seen.png")
    assert evaluate(folder, {"data.root": other})["data"]["test_images"] == 10


def row(naive, asymmetric, size=80):
    retrieval = {"teacher": {"map": 0.8}, "naive": {"map": naive}, "asymmetric": {"map": asymmetric}}
    cost = {"student": {"size": size, "gflops": 1, "latency_ms": 1}}
    return RowResults({0: {"headline": "map", "retrieval": retrieval, "cost": cost, "phases": {}}})


def test_gap_closed_has_one_baseline_the_strongest_at_the_first_rows_size():
    summary = summarise({"plain": row(0.4, 0.65), "zoomed": row(0.6, 0.7), "large": row(0.799, 0.75, 200)}, None)
    assert [found["gap_closed"] for found in summary["rows"]] == pytest.approx([0.25, 0.5, 0.75])
    assert "from 60.0, the naive score of the row zoomed" in " ".join(comparison_table(summary).notes)


@pytest.mark.parametrize("naive", [0.799, 0.85])
def test_gap_closed_is_left_out_where_there_is_no_gap(naive):
    summary = summarise({"plain": row(0.4, 0.65), "zoomed": row(naive, 0.7)}, None)
    assert [found["gap_closed"] for found in summary["rows"]] == [None, None]


def test_without_labels_only_rows_with_one_teacher_are_compared(recipe, tmp_path):
    unlabelled = {"data.labelled": False, "phases.teacher": None, "phases.distill.steps": 1}
    variants = {
        "first": {},
        "smaller": {"student.size": 16},
        "other": {"teacher.size": 32},
        "alone": {"student": None, "phases.distill": None},
    }
    suite = write_yaml(tmp_path / "suite.yaml", {"base": str(recipe), "set": unlabelled, "variants": variants})
    assert "No winner: without labels" in cli("compare", suite, "--seeds", 2, "--out", tmp_path / "out").stdout
    summary = compare(suite, tmp_path / "out", seeds=2)
    assert summary["winner"] is None
    assert [found["difference"] is None for found in summary["rows"][1:]] == [False, True, True]
    with pytest.raises(DistillkitError, match="trials must share it"):
        tune(recipe, tmp_path / "tuned", unlabelled | {"tune.ranges": {"teacher.size": {"choices": [32, 48]}}})
