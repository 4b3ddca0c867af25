import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import encoder, picture

from distillkit import DistillkitError, load_model, run
from distillkit.evaluation.cost import gflops
from distillkit.models.build import copy_of_teacher
from distillkit.models.saved import load_encoder, save_encoder
from distillkit.recipe.schema import Student


@pytest.mark.parametrize(
    ("backbone", "dropped"),
    [
        ("test_vit", ("blocks.3", "blocks.4", "blocks.5")),
        ("resnet18", ("layer3.1", "layer4.1")),
        ("convnext_atto", ("stages.2.blocks.3", "stages.2.blocks.4", "stages.2.blocks.5", "stages.3.blocks.1")),
    ],
)
def test_a_copy_is_cut_short_and_saved_so(backbone, dropped, tmp_path):
    teacher = encoder(backbone, 64)
    before = teacher.fingerprint()
    student = copy_of_teacher(teacher, Student(depth=0.5))
    assert student.spec.dropped_blocks == dropped and gflops(student) < 0.8 * gflops(teacher)
    assert teacher.fingerprint() == before and student.spec.space != teacher.spec.space
    assert student.stage_channels() == teacher.stage_channels()
    save_encoder(student, tmp_path)
    assert load_encoder(tmp_path).fingerprint() == student.fingerprint()


def test_larger_patches_see_a_larger_image_as_the_teacher_sees_the_small_one(tmp_path):
    teacher = encoder("test_vit", 64)
    save_encoder(copy_of_teacher(teacher, Student(patch=32, size=128)), tmp_path)
    small = torch.from_numpy(np.array([picture(n, size=(64, 64)) for n in range(2)])).permute(0, 3, 1, 2) / 255
    found = load_encoder(tmp_path)(F.interpolate(small, 128, mode="bicubic")).embedding
    wanted = teacher(small).embedding
    assert (found - wanted).norm(dim=1).max() < 0.1 * (wanted[0] - wanted[1]).norm()


def test_naive_gets_the_students_patches(recipe, tmp_path):
    overrides = {"teacher": {"backbone": "test_vit", "size": 64}, "student": {"patch": 24, "size": 48}}
    cost = run(recipe, tmp_path, overrides)["cost"]
    assert cost["naive"]["gflops"] == cost["student"]["gflops"]
    assert load_model(tmp_path / "student").spec.space == load_model(tmp_path / "teacher").spec.space
    assert not load_model(tmp_path / "teacher").spec.arguments


@pytest.mark.parametrize(("settings", "message"), [({"depth": 0.5}, "no block to drop"), ({"patch": 8}, "transformer")])
def test_what_a_backbone_cannot_give_is_refused(settings, message):
    with pytest.raises(DistillkitError, match=message):
        copy_of_teacher(encoder(), Student(**settings))
