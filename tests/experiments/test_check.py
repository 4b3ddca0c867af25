"""What `check` passes does not crash later."""

import pytest
from helpers import PLUGINS, TINY, encoder

from distillkit import DistillkitError, check, run
from distillkit.models.stages import matrices, matrices_of_stages
from distillkit.training import rehearsal

TROUBLE = {"phases.distill.losses.trouble.type": f"{PLUGINS}:Trouble"}


@pytest.mark.parametrize("backbone", ["levit_128s", "maxvit_pico_rw_256"])
def test_a_copy_at_a_size_that_the_backbone_cannot_take(recipe, tmp_path, backbone):
    overrides = {"teacher": {"backbone": backbone, "size": None, "pool": "native"}, "student.size": 80}
    with pytest.raises(DistillkitError, match="cannot run at 80 px"):
        run(recipe, tmp_path / "run", overrides)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("backbone", ["resnet18", "densenet121", "vgg11", "resnet50_clip", "test_vit"])
def test_the_stages_freeze_their_own_matrices_in_order(backbone):
    model = encoder(backbone, 64, pool="gem")
    places = {id(weight): place for place, weight in enumerate(matrices(model.backbone.modules()))}
    stages = [[places[id(weight)] for weight in matrices_of_stages(model.backbone, [stage])] for stage in (1, 2, 3, 4)]
    in_order = [place for stage in stages for place in stage]
    assert in_order == list(range(len(in_order))) and all(stages[:3])
    assert bool(stages[3]) == (backbone != "vgg11")  # whose last stage is a pooling


def test_a_loss_that_needs_a_missing_teacher(recipe):
    phases = {"teacher": None, "distill": None, "alone": {"learn": ["student"], "losses": {"rkd": {}}, "steps": 1}}
    with pytest.raises(DistillkitError, match=r"phases\.alone: a loss reads the teacher"):
        check(recipe, {"teacher": None, "student": TINY, "phases": phases})


def test_check_meets_a_plugins_bug_and_a_long_run_meets_it_first(recipe, tmp_path, monkeypatch):
    monkeypatch.setenv("TROUBLE", "bug@0")
    with pytest.raises(KeyError, match="a bug in the plugin"):
        check(recipe, TROUBLE)
    with pytest.raises(KeyError, match="a bug in the plugin"):
        run(recipe, tmp_path, TROUBLE | {"phases.teacher.steps": 10_000})
    assert not (tmp_path / "log.jsonl").exists()


def test_a_loss_that_needs_its_whole_batch_passes(recipe):
    overrides = {"phases.distill.losses.ten.type": f"{PLUGINS}:TenthNearest"}
    assert check(recipe, overrides | {"phases.distill.batch": 12})["steps"]["distill"] == 4
    with pytest.raises(RuntimeError):
        check(recipe, overrides | {"phases.distill.batch": 9})


def test_a_rehearsal_changes_no_result(recipe, finished, tmp_path, monkeypatch, cold_cache):
    monkeypatch.setattr(rehearsal, "REPAYS_STEPS", 0)
    run(recipe, tmp_path := tmp_path / "run")
    assert (tmp_path / "student/model.safetensors").read_bytes() == (
        finished / "student/model.safetensors"
    ).read_bytes()
