import json
import shutil

import numpy as np
import pytest
import torch
from helpers import PLUGINS, TINY, after_each_step, class_folders, cli, loop_of, picture, read_log, snapshot
from plugins import own_teacher

from distillkit import DistillkitError, embed, evaluate, load_model, retrieval_metrics, run
from distillkit.evaluation.own_gallery import OwnGallery
from distillkit.experiments.run import run_setup
from distillkit.experiments.setup import Setup, load_recipe

ONLY = {f"phases.distill.losses.{name}": None for name in ("absolute", "relational_ts", "relational_ss")}


def space(folder):
    return json.loads((folder / "model.json").read_text())["space"]


def test_the_run_folder(finished, recipe):
    metrics = json.loads((finished / "metrics.json").read_text())
    assert list(metrics["retrieval"]) == ["teacher", "naive", "asymmetric", "student", "untrained"]
    assert all(0 <= value <= 1 for scores in metrics["retrieval"].values() for value in scores.values())
    assert metrics["cost"]["student"]["gflops"] < metrics["cost"]["teacher"]["gflops"]
    assert (metrics["phases"]["teacher"]["views"], metrics["phases"]["distill"]["views"]) == (3 * 12, 4 * 5 * 3)
    last = read_log(finished)[-1]
    assert last["loss"] == pytest.approx(last["absolute"] + 0.7 * (last["relational_ts"] + last["relational_ss"]))
    assert load_recipe(finished / "recipe.yaml") == load_recipe(recipe)
    assert space(finished / "student") == space(finished / "teacher")


def test_the_scores_are_those_of_the_saved_models(finished, recipe):
    items = Setup(load_recipe(recipe)).data.splits.test.items
    student, teacher = (
        load_model(finished / role).embed(item.key for item in items) for role in ("student", "teacher")
    )
    labels = [item.label for item in items]
    reported = json.loads((finished / "metrics.json").read_text())["retrieval"]["asymmetric"]["map"]
    assert retrieval_metrics(student, labels, teacher, labels, same_images=True)["map"] == pytest.approx(reported)


def test_another_network_learns_to_land_in_the_teachers_space(recipe, tmp_path):
    overrides = {"student": {"backbone": "test_convnext", "pretrained": False}, "phases.distill.steps": 40}
    run(recipe, tmp_path, overrides | {"phases.teacher": None})
    losses = [line["absolute"] for line in read_log(tmp_path)]
    assert np.mean(losses[-10:]) < 0.6 * np.mean(losses[:5])
    student, teacher = (load_model(tmp_path / role).spec for role in ("student", "teacher"))
    assert student.space == teacher.space and student.preprocessing.mean == (0.5, 0.5, 0.5)


@pytest.mark.parametrize("sign", [1, -1])
def test_without_a_declared_alignment_measurement_decides(recipe, tmp_path, sign):
    loss = {"phases.distill.losses.mine": {"type": f"{PLUGINS}:Undeclared", "sign": sign}}
    run(
        recipe,
        tmp_path,
        ONLY | loss | {"student.size": 48, "phases.distill": {"steps": 20, "lr": 1e-5 if sign > 0 else 1e-2}},
    )
    assert (space(tmp_path / "student") == space(tmp_path / "teacher")) == (sign == 1)


def test_a_recipe_that_aligns_nothing_gets_a_warning(recipe):
    assert "at chance" in cli("check", recipe, *(f"{key}=null" for key in ONLY), "phases.distill.losses.rkd={}").stderr
    assert "at chance" not in cli("check", recipe).stderr


@pytest.mark.parametrize("loss", ["contextual", "d3still", "rkd", "pkt", "infonce", "logits", "classify", "pml"])
def test_each_built_in_loss_trains(recipe, finished, tmp_path, loss):
    options = {"loss": "ProxyAnchorLoss"} if loss == "pml" else {}
    run(recipe, tmp_path, ONLY | {"teacher.weights": finished / "teacher", f"phases.distill.losses.{loss}": options})
    assert all(line["grad_norm"] > 0 for line in read_log(tmp_path))


def test_losses_from_a_module_and_an_entry_point(recipe, tmp_path, monkeypatch):
    shutil.copy(PLUGINS, tmp_path / "house_losses.py")
    (info := tmp_path / "house_losses-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: house-losses\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[distillkit.losses]\nsharper = house_losses:Sharper\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert "sharper(factor=2.0, power=2)" in cli("losses").stdout
    run(
        recipe,
        tmp_path / "run",
        {"phases.distill.losses": {"sharper": {"factor": 3}, "mine": {"type": "house_losses:Sharper"}}},
    )
    line = read_log(tmp_path / "run")[-1]
    assert (line["sharper"], line["mine"]) == pytest.approx((3 * line["absolute"], 2 * line["absolute"]))


def test_a_plugins_parameters_learn(recipe, tmp_path):

    seen = []
    setup = Setup(load_recipe(recipe, {"phases.teacher": None, "phases.distill.losses.q.type": f"{PLUGINS}:Queue"}))
    run_setup(
        setup,
        tmp_path,
        watchers=after_each_step(
            lambda loop: seen.append(
                (loop.objective.losses["q"].head.weight.clone(), len(loop.objective.losses["q"].queue))
            )
        ),
    )
    assert not torch.equal(seen[0][0], seen[-1][0]) and [length for _, length in seen] == [6, 11, 16, 20]


def test_validation_keeps_the_start_when_training_does_harm(recipe, tmp_path):
    harm = {"data.val_fraction": 0.5, "phases.teacher": {"lr": 0.5, "validations": 1}, "phases.distill": None}
    metrics = run(recipe, tmp_path / "harmed", harm)
    untouched = run(recipe, tmp_path / "untouched", harm | {"phases.teacher": None})
    assert metrics["phases"]["teacher"]["kept_step"] == 0 and metrics["retrieval"] == untouched["retrieval"]


def test_an_own_teacher_on_unlabelled_photos(originals, tmp_path):
    code = shutil.copy(PLUGINS, tmp_path / "mine.py")
    overrides = {"data.root": originals, "teacher.backbone": f"{code}:own_teacher", "student": TINY | {"size": 32}}
    metrics = run(
        "aml/own-teacher", tmp_path / "run", overrides | {"phases.distill.steps": 4, "data.test_fraction": 0.6}
    )
    assert (
        metrics["retrieval"]["teacher"]["agreement_at_10"] == 1 > metrics["retrieval"]["asymmetric"]["agreement_at_10"]
    )
    image = picture(1, size=(48, 48))
    expected = own_teacher()[0]((torch.tensor(np.asarray(image)).permute(2, 0, 1)[None] / 255 - 0.5) / 0.25)
    np.testing.assert_allclose(
        load_model(tmp_path / "run/teacher", trust_code=code).embed([image]),
        (expected / expected.norm()).detach(),
        atol=1e-5,
    )
    code.unlink()
    assert load_model(tmp_path / "run/student").embed([image]).shape == (1, 12)
    with pytest.raises(DistillkitError, match=r"mine\.py does not exist"):
        load_model(tmp_path / "run/teacher", trust_code=code)


def test_evaluate_on_other_data_and_on_seen_data(finished, photos, tmp_path):
    folder = shutil.copytree(finished, tmp_path / "moved")
    before = snapshot(folder)
    assert evaluate(folder)["retrieval"] == json.loads((folder / "metrics.json").read_text())["retrieval"]
    other = evaluate(folder, {"data.root": class_folders(tmp_path / "other", 4, first=50)})
    assert (other["data"]["queries"], other["data"]["test_images_trained_on"]) == (20, 0)
    assert (
        "35 test images were in the teacher's training data" in cli("evaluate", folder, "data.test_fraction=1").stderr
    )
    assert evaluate(folder, {"student.size": 24})["cost"]["student"]["size"] == 24
    assert len(list((folder / "evaluations").iterdir())) == 4 and snapshot(folder).items() > before.items()
    with pytest.raises(DistillkitError, match="cannot change saved models"):
        evaluate(folder, {"phases.distill.lr": 1})


def test_evaluate_with_an_own_gallery(finished, photos, tmp_path, monkeypatch):
    folder = shutil.copytree(finished, tmp_path / "run")
    embed(folder / "teacher", photos, tmp_path / "gallery.npz")
    found = evaluate(folder, {"data.gallery_embeddings": tmp_path / "gallery.npz"})["retrieval"]["asymmetric"]
    assert found == pytest.approx(evaluate(folder)["retrieval"]["asymmetric"])
    arrays = dict(np.load(tmp_path / "gallery.npz"))
    np.savez(tmp_path / "shuffled.npz", embeddings=arrays["embeddings"][::-1], paths=arrays["paths"])
    with pytest.raises(DistillkitError, match="does not match the model"):
        evaluate(folder, {"data.gallery_embeddings": tmp_path / "shuffled.npz"})
    monkeypatch.setattr(OwnGallery, "verify", lambda *_: True)  # wrong rows then show that they are what is scored
    wrong = evaluate(folder, {"data.gallery_embeddings": tmp_path / "shuffled.npz"})["retrieval"]["asymmetric"]
    assert wrong["map"] < found["map"] - 0.1


def test_copies_from_a_folder_of_originals(finished_copies):
    metrics = json.loads((finished_copies / "metrics.json").read_text())
    assert list(metrics["retrieval"]) == ["teacher", "student", "untrained", "verified"]
    assert (metrics["data"]["train_images"], metrics["data"]["queries"], metrics["data"]["queries_without_source"]) == (
        21,
        24,
        5,
    )
    assert {"crop", "screenshot"} < set(metrics["retrieval"]["student"]["top1_by_edit"])
    terms = [value for key, value in read_log(finished_copies)[0].items() if key.startswith("multi_head.")]
    assert len(terms) == 5 and sum(terms) == pytest.approx(read_log(finished_copies)[0]["loss"])
    student = load_model(finished_copies / "student")
    assert student.spec.preprocessing.crop_fraction is None and student.background.shape == (21, 16)
    assert student.encoder.postprocess[0].linear.in_features == sum(student.encoder.stage_channels()[1:])
    assert student.spec.space != space(finished_copies / "teacher")


def test_copies_with_a_frozen_teacher_and_unnormalised_vectors(copies_recipe, finished_copies, tmp_path):
    run(copies_recipe, tmp_path, {"teacher.weights": finished_copies / "teacher", "student.normalize": False})
    assert space(tmp_path / "teacher") == space(finished_copies / "teacher")
    assert abs(np.linalg.norm(load_model(tmp_path / "student").embed([picture(0)])) - 1) > 0.01


def test_the_full_size_multi_head_recipe_takes_steps(originals, tmp_path):

    random = {"teacher.pretrained": False, "student.pretrained": False, "data.test_fraction": 0.85}
    overrides = random | {"data.root": originals, "phases.joint": {"steps": 2, "batch": 2}}
    loop = loop_of("copies/multi-head", "joint", overrides=overrides)
    before = {role: network.fingerprint() for role, network in loop.networks.items()}
    list(loop.run())
    assert loop.networks["teacher"].spec.dim == 2048
    assert all(network.fingerprint() != before[role] for role, network in loop.networks.items())


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_whole_runs_on_cuda(recipe, copies_recipe, finished, tmp_path):
    on_gpu = {"runtime.device": "cuda", "runtime.precision": "auto"}
    expected = json.loads((finished / "metrics.json").read_text())["retrieval"]["teacher"]["map"]
    assert run(recipe, tmp_path / "aml", on_gpu | {"phases.distill.reuse": 2})["retrieval"]["teacher"][
        "map"
    ] == pytest.approx(expected, abs=0.1)
    assert run(copies_recipe, tmp_path / "copies", on_gpu)["device"] == "cuda"
