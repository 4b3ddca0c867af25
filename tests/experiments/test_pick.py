import json
import shutil

import numpy as np
import pytest
from helpers import (
    PLUGINS,
    RUNTIME,
    TINY,
    class_folders,
    cli,
    encoder,
    flat_folder,
    picture,
    save,
    snapshot,
    write_yaml,
)

from distillkit import DistillkitError, evaluate, load_model, pick, run
from distillkit.evaluation.cost import gflops
from distillkit.evaluation.embedder import Embedder
from distillkit.experiments import pick as picking
from distillkit.experiments.picking import budget, clock, contest
from distillkit.experiments.picking.recipes import Recipes
from distillkit.experiments.picking.screen import Screen
from distillkit.experiments.setup import load_recipe
from distillkit.recipe.layers import override_layer, recipe_layers

BUDGET = "0.02gflops"
EFFICIENT = {"backbone": "test_efficientnet", "pretrained": False}


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    return {
        "extends": "best/asymmetric-small",
        "data": {"root": str(class_folders(tmp_path_factory.mktemp("photos"), classes=20))},
        "teacher": TINY | {"size": 96, "dim": 16},
        "phases": {"teacher": {"steps": 4, "batch": 12}, "distill": {"steps": 24, "batch": 8, "freeze_stages": []}},
        "pick": {
            "teachers": [TINY, EFFICIENT],
            "students": [{"init": "teacher"}, {"init": "teacher", "patch": 21}, EFFICIENT],
            "trials": 2,
            "trial_steps": 6,
        },
        "runtime": RUNTIME,
    }


@pytest.fixture(scope="module")
def picked(plan, tmp_path_factory, _own_cache):
    """Also the images that were embedded before there was a winner."""
    folder, embedded, original = tmp_path_factory.mktemp("picked"), set(), Embedder.__call__

    def spy(self, encoder, items, stages=False):
        if not (folder / "run.json").exists():
            embedded.update(item.key for item in items)
        return original(self, encoder, items, stages)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Embedder, "__call__", spy)
        return folder, pick(plan, folder, budget=BUDGET), embedded


@pytest.fixture
def no_export(monkeypatch):
    """It takes longer than all the rest."""
    monkeypatch.setattr(picking, "_export", lambda *_: {})


def recipes_of(plan, overrides):
    return Recipes([*recipe_layers(plan), override_layer(overrides)])


def test_the_winner_is_the_best_tried_and_is_an_ordinary_run(picked, tmp_path):
    folder, result, _ = picked
    candidates, winner = result["candidates"], result["winner"]
    assert {one["teacher"]["backbone"] for one in candidates} == {"test_resnet", "test_efficientnet"}
    assert all(one["gflops"] <= 0.02 for one in candidates)
    scores = [one["trial_score"] for one in candidates if "trial_score" in one]
    assert len(scores) == 2 and winner["trial_score"] >= max(scores) - 0.01
    assert ["not a vision transformer" in entry["reason"] for entry in result["skipped"]] == [True, True]
    student = load_model(folder / "student")
    assert student.spec.space == load_model(folder / "teacher").spec.space
    assert result["metrics"]["cost"]["student"]["gflops"] == winner["gflops"]
    assert load_model(folder / "student.onnx").embed(picture(1)) == pytest.approx(student.embed(picture(1)), abs=1e-4)
    assert run(folder / "recipe.yaml", tmp_path)["retrieval"] == result["metrics"]["retrieval"]
    assert evaluate(folder)["retrieval"] == result["metrics"]["retrieval"]
    assert json.loads((folder / "candidates.json").read_text())["winner"] == winner
    assert f"the choice is {winner['name']}" in (folder / "report.html").read_text(encoding="utf-8")


def test_no_test_image_is_seen_before_the_choice(picked, plan):
    splits = recipes_of(plan, {}).data.splits
    assert picked[2] and not picked[2] & {item.key for item in splits.test.items}


def test_a_finished_pick_stays_and_another_is_refused(picked, plan, finished, tmp_path):
    folder, before = picked[0], snapshot(picked[0])
    result = cli("pick", write_yaml(tmp_path / "plan.yaml", plan), "--budget", "20 MFLOPs", "--out", folder)
    assert result.stdout.startswith("Within 0.02 GFLOPs, the choice is") and "student.onnx (fp32)" in result.stdout
    with pytest.raises(DistillkitError, match=r"budget: .0\.02 GFLOPs. -> .0\.01 GFLOPs"):
        pick(plan, folder, budget="0.01gflops")
    assert snapshot(folder) == before
    before = snapshot(finished)
    with pytest.raises(DistillkitError, match="holds a run"):
        pick(plan, finished, budget=BUDGET)
    assert snapshot(finished) == before


@pytest.mark.usefixtures("no_export")
def test_a_stopped_pick_goes_on_and_ends_the_same(picked, plan, tmp_path, monkeypatch):
    calls = []

    def stopping(owner, name, at):
        original = getattr(owner, name)

        def stand_in(*given, **named):
            calls.append(name)
            if calls.count(name) == at:
                raise KeyboardInterrupt
            return original(*given, **named)

        monkeypatch.setattr(owner, name, stand_in)

    stopping(Screen, "candidates", 3), stopping(contest, "run_setup", 2)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            pick(plan, tmp_path, budget=BUDGET)
    result = pick(plan, tmp_path, budget=BUDGET)
    assert (calls.count("candidates"), calls.count("run_setup")) == (5 + 1 + 3, 2 + 1)
    assert result["metrics"]["retrieval"] == picked[1]["metrics"]["retrieval"]


@pytest.mark.usefixtures("no_export")
def test_little_time_means_fewer_candidates_and_steps(plan, tmp_path, monkeypatch):
    monkeypatch.setattr(clock.Clock, "used", 31)
    monkeypatch.setattr(Screen, "_pace", lambda *_: 0.01)
    longer = {"phases.teacher.steps": 40, "phases.distill.steps": 240}
    with pytest.raises(DistillkitError, match="more --minutes"):
        pick(plan, tmp_path, longer, budget=BUDGET, minutes=1)
    result = pick(plan, tmp_path, longer, budget=BUDGET, minutes=1.7)
    assert {entry["reason"] for entry in result["skipped"]} == {"there was no time to screen it"}
    steps = {name: phase["steps"] for name, phase in result["metrics"]["phases"].items()}
    assert steps == result["shortened_to"] and 20 <= steps["distill"] < 120 and steps["teacher"] < 20


def test_a_budget_in_ms_is_held_to_the_exported_file(plan, tmp_path, monkeypatch):
    timed = []

    def by_size(model, _):
        timed.append(type(model).__name__)
        return model.spec.preprocessing.size / 16  # not in proportion to the FLOPs, so the first estimate is too large

    monkeypatch.setattr(budget, "latency_ms", by_size)
    monkeypatch.setattr(budget, "int8_file", lambda graph, _: (graph.SerializeToString(), 0))
    one = {"pick": {"teachers": [TINY], "students": [{"init": "teacher"}], "trials": 0}}
    result = pick(plan, tmp_path, one, budget="3.5ms")
    assert set(timed) == {"OnnxModel"} and result["winner"]["latency_ms"] == 3
    assert load_model(tmp_path / "student.onnx").spec.preprocessing.size == 48 and result["export"]["latency_ms"] > 0


def test_another_budget_with_the_same_winner_is_reported_anew(picked, plan, tmp_path, no_export):
    folder = shutil.copytree(picked[0], tmp_path / "again")
    result = pick(plan, folder, budget="0.0201gflops", overwrite=True)
    assert result["winner"]["name"] == picked[1]["winner"]["name"] and result["budget"]["limit"] == 0.0201
    assert "Within 0.0201 GFLOPs" in (folder / "report.html").read_text(encoding="utf-8")


def test_a_trial_does_not_beat_a_more_promising_candidate_that_had_none():
    strong, weak = ({"screen_score": score, "teacher_score": 0.9, "gflops": 1} for score in (0.8, 0.5))
    assert contest.ranking([tried := weak | {"trial_score": 0.6}, strong]) == [strong, tried]
    assert contest.ranking([strong | {"trial_score": 0.55}, tried])[0] == tried


@pytest.mark.parametrize(("score", "cost", "wins"), [(0.795, 0.7, True), (0.795, 0.9, False), (0.78, 0.7, False)])
def test_a_tie_goes_to_the_clearly_cheaper_candidate(score, cost, wins):
    best = {"screen_score": 0.7, "teacher_score": 0.9, "trial_score": 0.8, "gflops": 1}
    other = best | {"trial_score": score, "gflops": cost}
    assert contest.ranking([best, other]) == ([other, best] if wins else [best, other])


def test_classes_too_small_to_share_are_held_out_whole(plan, tmp_path):
    for split in ("train", "test"):
        for scene, shot in np.ndindex(12, 3):
            save(picture(scene, shot + 3 * (split == "test")), tmp_path / f"{split}/{scene}/{shot}.png")
    assert recipes_of(plan, {"data.root": tmp_path}).on_validation({}, {}).data.val_by == "classes"


def test_sizes_are_the_largest_that_fit():
    student = encoder(size=80)
    assert budget.Budget(f"{gflops(student) * 1.01:f}gflops").sizes(student, 224, None) == [80, 64]
    assert budget.Budget("9gflops").sizes(student, 160, None) == [160]
    with pytest.raises(DistillkitError, match="every size"):
        budget.Budget("0.001mflops").sizes(student, 224, None)


@pytest.mark.parametrize("text", ["1.2", "ms", "0ms", "-1ms", "1,2gflops", "3s", "nanms"])
def test_a_bad_budget_is_refused_before_anything_is_written(plan, tmp_path, text):
    with pytest.raises(DistillkitError, match=r"as in 1\.2gflops or 3ms"):
        pick(plan, tmp_path / "out", budget=text)
    assert not (tmp_path / "out").exists()


def test_the_teacher_stays_if_it_is_named_or_there_are_no_labels(plan, tmp_path):
    assert recipes_of(plan, {}).teachers == [TINY, EFFICIENT]
    assert recipes_of(plan, {"teacher.backbone": "test_vit"}).teachers == [{}]
    assert recipes_of(plan, {"teacher.backbone": f"{PLUGINS}:own_teacher"}).teachers == [{}]
    unlabelled = recipes_of(plan, {"data.root": flat_folder(tmp_path, 30)})
    assert unlabelled.teachers == [{}] and list(unlabelled.base.phases) == ["distill"]
    with pytest.raises(DistillkitError, match=r"pick, with .* student\.dept: unknown key; did you mean 'depth'"):
        recipes_of(plan, {"pick.students": [{"dept": 0.5}]})


@pytest.mark.usefixtures("no_export")
def test_a_teacher_from_a_function_gets_a_student_without_labels(plan, tmp_path):
    overrides = {
        "data.root": flat_folder(tmp_path / "photos", 60),
        "teacher.backbone": f"{PLUGINS}:own_teacher",
        "pick.students": [{"init": "teacher"}, TINY],
    }
    result = pick(plan, tmp_path / "out", overrides, budget=BUDGET)
    assert result["winner"]["student"]["backbone"] == "test_resnet" and result["metric"] == "agreement_at_10"
    assert "would need its code" in result["skipped"][0]["reason"]


@pytest.mark.parametrize("name", ["best/asymmetric", "best/asymmetric-small", "best/own-teacher"])
def test_the_shipped_lists_are_valid(name, photos):
    assert len(list(recipes_of(name, {"data.root": photos}).pairs())) >= 8


def test_the_recipe_for_an_own_teacher_copies_it_where_it_can(photos):
    def student(backbone):
        return load_recipe("best/own-teacher", {"data.root": photos, "teacher.backbone": backbone}).student

    assert (student("test_vit").init, student("test_vit").backbone) == ("teacher", None)
    assert student(f"{PLUGINS}:own_teacher").backbone == "resnet18.tv_in1k"
