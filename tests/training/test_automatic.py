"""What the recommended recipes decide by themselves: the learning rate, and whether training helped."""

import numpy as np
import pytest
import torch
from helpers import TINY, class_folders, cli, encoder, flat_folder, loop_of, picture

from distillkit import Loss, load_model, run
from distillkit.data.items import Item
from distillkit.experiments.setup import Setup, load_recipe
from distillkit.models.projection import within_class_whitening
from distillkit.recipe.schema import Data
from distillkit.report.tables import shortfalls
from distillkit.tasks.splits import split_items
from distillkit.training.callbacks import zoom_trial
from distillkit.training.callbacks.lr_trial import LrTrial
from distillkit.training.loop import PhaseLoop

AUTO = {"phases.teacher.lr": "auto", "phases.distill.lr": "auto"}


def weights_of(run_folder):
    return (run_folder / "student/model.safetensors").read_bytes()


def test_the_trial_leaves_no_trace_but_its_rate(recipe, tmp_path):
    more = {"phases.distill.optimizer": "muon", "phases.distill.losses.recent_contextual": {}}
    phases = run(recipe, tmp_path / "auto", AUTO | more)["phases"]
    run(recipe, tmp_path / "given", {f"phases.{name}.lr": phases[name]["lr"] for name in phases} | more)
    assert weights_of(tmp_path / "auto") == weights_of(tmp_path / "given")


def test_a_network_that_a_step_moves_ten_times_as_far_gets_a_tenth_of_the_rate(recipe):
    def rate(weight_scale, **overrides):
        teacher = encoder(size=48, dim=16)
        with torch.no_grad():  # the same function, since its output is normalised
            for parameter in teacher.projection.parameters():
                parameter *= weight_scale
        teacher.learn_except = lambda _: (teacher.backbone.requires_grad_(False), teacher.pooling.requires_grad_(False))
        loop = loop_of(recipe, "teacher", {"teacher": teacher}, AUTO | overrides)
        LrTrial().before_step(loop)
        return loop.optimiser.lr

    usual = rate(0.1)
    assert rate(0.01) == pytest.approx(usual / 10, rel=0.15)
    assert rate(0.1, **{"phases.teacher.steps": 48}) == pytest.approx(usual / 2, rel=0.15)


def test_a_loss_without_a_gradient_gets_a_cautious_rate(recipe):
    loop = loop_of(recipe, "teacher", overrides=AUTO | {"phases.teacher.losses.triplet.weight": 0})
    LrTrial().before_step(loop)
    assert loop.optimiser.lr < 1e-5


def test_a_zoom_does_not_hide_harmful_training(recipe, tmp_path, monkeypatch):
    def score(loop, _):
        student, start = loop.networks["student"], loop.networks["untrained"]
        return student.spec.preprocessing.zoom - 0.1 * (student.fingerprint() != start.fingerprint())

    monkeypatch.setattr(zoom_trial, "choose_zoom", lambda errors, _: max(errors))
    monkeypatch.setattr(PhaseLoop, "score", score)
    overrides = {"student": {"zoom": "auto", "size": 24}, "data.val_fraction": 0.3}
    phase = run(recipe, tmp_path, overrides | {"phases.distill": {"steps": 21, "validations": 1}})["phases"]["distill"]
    assert (phase["kept_step"], phase["zoom"]) == (0, 2)


def test_teachers_that_start_differently_are_not_shared(recipe):
    keys = {Setup(load_recipe(recipe, {"teacher.whiten_classes": flag})).teacher_key() for flag in (True, False)}
    assert len(keys) == 2


def test_a_resumed_run_keeps_its_rate(recipe, tmp_path, monkeypatch):
    run(recipe, tmp_path / "calm", AUTO)
    original = LrTrial.before_step

    def stopping(self, loop):
        original(self, loop)
        if (loop.name, loop.step) == ("distill", 2):
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(LrTrial, "before_step", stopping)
        run(recipe, tmp_path / "stopped", AUTO | {"runtime.checkpoint_seconds": 0})
    run(recipe, tmp_path / "stopped", AUTO)
    assert weights_of(tmp_path / "calm") == weights_of(tmp_path / "stopped")


class Collapse(Loss):
    """Gives every image the same embedding."""

    per_image = aligns = True

    def forward(self, step):
        return -step.student.embedding.mean()


def test_harmful_training_is_taken_back_without_labels(tmp_path):
    overrides = {
        "data.root": flat_folder(tmp_path / "photos", 120),
        "teacher": TINY | {"size": 48},
        "student": {"size": 32, "zoom": None},
        "phases.distill": {"steps": 10, "batch": 8, "lr": 0.03},
        "phases.distill.losses": {"absolute": None, "recent_contextual": None, "harm": {"type": Collapse}},
    }
    metrics = run("best/own-teacher", tmp_path / "watched", overrides)
    assert metrics["phases"]["distill"]["kept_step"] == 0
    ours, start = (load_model(tmp_path / "watched" / role).embed(picture(1)) for role in ("student", "untrained"))
    assert np.array_equal(ours, start)
    unwatched = run("best/own-teacher", tmp_path / "unwatched", overrides | {"data.watch": False})
    assert "worse than the teacher given the same small queries" in shortfalls(unwatched)[0]
    page = (tmp_path / "unwatched/report.html").read_text(encoding="utf-8")
    assert page.index("is worse than") < page.index("<table>")
    assert cli("evaluate", tmp_path / "unwatched").stdout.startswith("The student (asymmetric")


def test_harmful_teaching_is_taken_back_with_labels(tmp_path):
    overrides = {
        "data.root": class_folders(tmp_path / "photos", 40),
        "teacher": TINY | {"size": 32, "dim": 16},
        "student": None,
        "phases": {"distill": None, "teacher": {"steps": 4, "batch": 8, "lr": 0.3}},
    }
    assert run("best/asymmetric-small", tmp_path / "run", overrides)["phases"]["teacher"]["kept_step"] == 0


@pytest.mark.parametrize(
    ("scores", "expected"),
    [((0.5, 0.7, 0.6), []), ((0.8, 0.7, 0.6), ["naive"]), ((0.5, 0.7, 0.75), ["untrained"]), ((0.7001, 0.7, 0), [])],
)
def test_the_verdict_names_the_baseline_that_wins(scores, expected):
    retrieval = {name: {"map": score} for name, score in zip(("naive", "asymmetric", "untrained"), scores)}
    cost = {name: {"gflops": 1} for name in ("naive", "student")}
    found = shortfalls({"headline": "map", "retrieval": retrieval, "cost": cost})
    assert [name for name in ("naive", "untrained") for line in found if f"({name}:" in line] == expected


def watched(classes, shots, test_classes):
    items = [Item(f"{c}/{s}", str(c), "train", digest=f"{c}-{s}") for c, s in np.ndindex(classes, shots)]
    items += [Item(f"t{c}/{s}", str(c), "test", digest=f"t{c}-{s}") for c in test_classes for s in range(3)]
    splits = split_items(items, Data(layout="demo", watch=True))
    val, trained = splits.val.items if splits.val else [], {item.label for item in splits.train}
    assert not {item.key for item in val} & {item.key for item in splits.train}
    return len(val), len({item.label for item in val} - trained)


@pytest.mark.parametrize(
    ("classes", "shots", "test_classes", "expected"),
    [
        (40, 30, (98, 99), (4 * 30 + 36 * 3, 4)),  # new classes, among images of the others
        (5, 160, (0, 1), (160, 0)),  # the task is about the training classes, so none is given up
        (3000, 4, (-1, -2), (200, 50)),
        (6, 500, (8, 9), (400 + 4 * 33, 2)),
        (3, 2, (8, 9), (0, 0)),
    ],
)
def test_the_watched_images_mirror_the_test_images(classes, shots, test_classes, expected):
    assert watched(classes, shots, test_classes) == expected


def test_whitening_shrinks_what_varies_within_a_class():
    labels = torch.arange(400) % 4
    features = torch.zeros(400, 8)
    features[:, 0], features[:, 1] = labels, torch.randn(400, generator=torch.Generator().manual_seed(0))
    scales = within_class_whitening(features, labels).diag()
    assert scales[0] == pytest.approx(1) and scales[1] == pytest.approx((1 + 8 / 3) ** -0.5)
