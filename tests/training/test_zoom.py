import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import PLUGINS, TINY, after_each_step, encoder, loop_of, picture, save
from PIL import Image

from distillkit import DistillkitError, check, export, load_model, run
from distillkit.experiments.run import run_setup
from distillkit.experiments.setup import Setup, load_recipe
from distillkit.models.migration import with_zoom
from distillkit.models.torch_model import TorchModel
from distillkit.training.callbacks import zoom_trial as zoom
from distillkit.training.loop import PhaseLoop

AUTO = {"student": {"zoom": "auto", "size": 24}, "phases.teacher": None, "phases.distill.steps": 21}


def zoom_in(student, teacher, factor):
    student.spec = student.spec.zoomed_into(teacher.spec, factor)


def crop_of(model):
    return load_model(model).spec.preprocessing.crop_fraction


@pytest.mark.parametrize("more", [{}, {"second": {"type": "crop"}}, {"pad": {}}])
@pytest.mark.parametrize("cropped", [1, 0])
def test_the_student_trains_on_the_middle_of_the_teachers_view(recipe, cropped, more):
    steps = {"crop": {"p": cropped, "area": [0.5, 1]}, "jitter": None} | more
    networks, seen = (
        {"teacher": encoder(size=64, dim=16, pool="gem"), "student": encoder(size=32, dim=16, pool="gem")},
        [],
    )
    zoom_in(networks["student"], networks["teacher"], 2)
    loop = loop_of(recipe, "distill", networks, {"phases.distill.views.steps": steps})
    networks["student"].register_forward_pre_hook(lambda _, given: seen.append(given[0]))
    next(loop.run())
    batch = loop.batches.load(0)
    whole = batch.render("teacher", batch.rows, networks["teacher"].spec.preprocessing)
    assert (torch.cat(seen) - whole[..., 16:48, 16:48]).abs().mean() < 0.004
    assert (torch.cat(seen) - F.avg_pool2d(whole, 2)).abs().mean() > 0.015


def test_the_zoom_reaches_the_saved_and_the_exported_model(recipe, tmp_path):
    run(recipe, tmp_path / "run", {"student.zoom": 2})
    export(tmp_path / "run/student", tmp_path / "s.onnx")
    assert crop_of(tmp_path / "run/teacher") == 0.875
    assert crop_of(tmp_path / "run/student") == crop_of(tmp_path / "s.onnx") == 0.875 / 2


def test_a_zoomed_jpeg_is_decoded_large_enough(tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (128, 128, 3), np.uint8)
    path, student = save(Image.fromarray(noise).resize((512, 512)), tmp_path / "a.jpg"), encoder(size=32)
    zoom_in(student, encoder(size=128), 4)
    model, pixels = TorchModel(student), []
    model.embed_pixels = lambda given: pixels.append(given.astype(int)) or np.ones((1, model.spec.dim))
    model.embed(path), model.embed(Image.open(path))
    assert np.abs(pixels[0] - pixels[1]).mean() < 5


def test_a_zoom_needs_a_clear_gain_and_a_middle_that_the_teacher_recognises():
    rng = np.random.default_rng(0)
    base, noise = rng.random(160), rng.normal(0, 0.1, 160)
    noise -= noise.mean()
    assert zoom.choose_zoom({1: base, 1.25: base + noise - 0.005, 2: base + 0.1}, lambda _: base * 0) == 1
    errors = {1: base, 1.25: base - 0.02, 2: base + noise - 0.05}
    assert zoom.choose_zoom(errors, lambda _: base * 0) == 2
    assert zoom.choose_zoom(errors, {1.25: base * 0, 2: base}.get) == 1.25
    assert zoom.choose_zoom(errors, lambda _: base) == 1


def test_a_zoom_that_loses_an_off_centre_subject_is_passed_over():
    views = torch.zeros(8, 3, 50, 50)
    views[..., 20:30, 20:30] = 1
    zoom.move_off_centre(views)
    centres = [tuple(view[0].nonzero().float().mean(0).add(0.5).tolist()) for view in views]
    assert set(centres[::2]) == {(25, 25)} and set(centres[1::2]) == {(15, 15), (15, 35), (35, 15), (35, 35)}
    base = np.random.default_rng(0).random(160)
    errors = {1: base, 1.25: base - 0.02, 2: base + np.tile([-0.3, 0.05], 80)}
    assert zoom.choose_zoom(errors, lambda _: base * 0) == 1.25


def test_the_trial_tries_every_zoom_and_a_resume_keeps_its_choice(recipe, tmp_path, monkeypatch):
    class Stop(Exception):
        pass

    tried, judged = [], []

    def watch(loop):
        tried.append(loop.networks["student"].spec.preprocessing.zoom)
        if len(tried) in (2, 6, 8):
            raise Stop

    monkeypatch.setattr(zoom, "choose_zoom", lambda errors, _: judged.append(errors) or 1.6)
    overrides = AUTO | {"runtime.checkpoint_seconds": 0}
    for _ in range(3):
        with pytest.raises(Stop):
            run_setup(Setup(load_recipe(recipe, overrides)), tmp_path / "stopped", watchers=after_each_step(watch))
    assert tried == pytest.approx([1, 1.25, 1.25, 1.6, 2, 1.6, 1.6, 1.6])
    for name in ("stopped", "calm"):
        run(recipe, tmp_path / name, overrides)
        assert crop_of(tmp_path / name / "student") == 0.875 / 1.6
    stopped, calm = (load_model(tmp_path / name / "student").embed(picture(1)) for name in ("stopped", "calm"))
    assert np.array_equal(stopped, calm) and len(judged) == 3
    assert len({errors.mean() for errors in judged[0].values()}) == 4


def test_a_student_as_large_as_its_teacher_is_not_zoomed(recipe, tmp_path, monkeypatch):
    monkeypatch.setattr(zoom, "choose_zoom", lambda errors, _: max(errors))
    run(recipe, tmp_path, AUTO | {"student.size": 48})
    assert crop_of(tmp_path / "student") == 0.875


def test_a_zoom_needs_a_teacher_that_crops(copies_recipe):
    with pytest.raises(DistillkitError, match=r"student\.zoom: the teacher squashes"):
        check(copies_recipe, {"student.zoom": 1.5})
    with pytest.raises(DistillkitError, match=r"student\.zoom: .* no teacher"):
        check("best/copies-small", {"student.zoom": 2, "data.root": "."})


def test_the_first_aligning_phase_chooses_and_the_choice_is_reported(recipe, tmp_path, monkeypatch):
    monkeypatch.setattr(zoom, "choose_zoom", lambda errors, _: max(errors))
    warm = {"before": "distill", "learn": ["student"], "losses": {"triplet": {}}, "batch": 8, "steps": 1}
    assert run(recipe, tmp_path, AUTO | {"phases.warm": warm})["phases"]["distill"]["zoom"] == 2
    assert "middle 50%" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_the_teacher_is_judged_on_the_same_middle(recipe, monkeypatch):
    found = {}
    monkeypatch.setattr(zoom, "choose_zoom", lambda errors, teacher: found.update({z: teacher(z) for z in errors}) or 1)
    networks = {"teacher": encoder(size=64, dim=16, pool="gem"), "student": encoder(size=32, dim=16, pool="gem")}
    loop = loop_of(recipe, "distill", networks, {"phases.distill.steps": 20}, {"trial": (trial := zoom.ZoomTrial())})
    loop.step = 4
    trial.before_step(loop)
    assert 0 == found[1].mean() < found[1.25].mean() < found[2].mean()
    assert networks["teacher"].spec.preprocessing.crop_fraction == 0.875


def test_kept_weights_keep_the_zoom_that_they_were_scored_at(recipe, tmp_path, monkeypatch):
    monkeypatch.setattr(zoom, "choose_zoom", lambda errors, _: max(errors))
    monkeypatch.setattr(PhaseLoop, "score", lambda loop, _: -loop.step)
    metrics = run(recipe, tmp_path, AUTO | {"data.val_fraction": 0.3, "phases.distill.validations": 1})
    assert metrics["phases"]["distill"]["kept_step"] == 0 and crop_of(tmp_path / "student") == 0.875


@pytest.mark.parametrize(("teacher", "student", "expected"), [(1, 0.875, 1), (None, 0.4375, 2), (0.875, 0.7, 1.25)])
def test_a_student_of_format_3_trains_at_the_zoom_that_its_crop_shows(teacher, student, expected):
    specs = [encoder(pool=pool).spec.model_copy(update={"format": 3}) for pool in ("avg", "gem")]
    found = with_zoom(specs[0].preprocessed(crop_fraction=student), specs[1].preprocessed(crop_fraction=teacher))
    assert found.preprocessing.zoom == pytest.approx(expected)


@pytest.mark.parametrize("stored_format", [3, 4])
def test_a_saved_student_goes_on_at_its_zoom_under_a_teacher_that_crops_nothing(recipe, tmp_path, stored_format):
    own = {"teacher.backbone": f"{PLUGINS}:own_teacher", "student": TINY | {"size": 24, "zoom": 2}}
    run(recipe, tmp_path / "first", own)
    start, seen = tmp_path / "first/student", []
    if stored_format == 3:
        spec = json.loads((start / "model.json").read_text())
        del spec["preprocessing"]["zoom"], spec["projection_dim"], spec["postprocess"]
        (start / "model.json").write_text(json.dumps(spec | {"format": 3, "pool": "gem", "projected": True}))
    setup = Setup(
        load_recipe(recipe, own | {"student": {"weights": start, "size": 24}, "phases.distill.views.steps.pad": {}})
    )
    setup.models.initial["student"].register_forward_pre_hook(lambda _, given: seen.append(given[0]))

    def compare_views(loop):
        batch = loop.batches.load(loop.step - 1)
        whole = batch.render("teacher", batch.rows, loop.networks["teacher"].spec.preprocessing)
        assert torch.allclose(seen[-1], whole[..., 12:36, 12:36], atol=1e-5)

    metrics = run_setup(setup, tmp_path / "further", watchers=after_each_step(compare_views))
    assert metrics["phases"]["distill"]["zoom"] == 2 and crop_of(tmp_path / "further/student") == 0.5
