"""Weights files, functions and preprocessing, as users bring them."""

import argparse
import json
from collections import UserDict, deque
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from helpers import PLUGINS, TINY, picture, read_log
from plugins import own_teacher
from safetensors.torch import save_file

from distillkit import DistillkitError, export, load_model, run
from distillkit.models.build import build_encoder
from distillkit.models.torch_model import TorchModel
from distillkit.recipe.schema import Teacher
from distillkit.training.run_models import give_own_space
from distillkit.views.plan import ViewPlan
from distillkit.views.render import render


def under(prefix, weights):
    return {prefix + key: value for key, value in weights.items()}


def loaded(backbone, stored, tmp_path):
    torch.save(stored, tmp_path / "last.ckpt")
    return build_encoder(Teacher(backbone=backbone, weights=tmp_path / "last.ckpt"), False).backbone.state_dict()


HEAD = {"head.weight": torch.ones(3, 3)}
FORMS = {
    "lightning": lambda ours, _: {"state_dict": under("model.", ours) | HEAD, "hyper_parameters": UserDict(a=Path())},
    "tutorial": lambda ours, _: {"model_state_dict": ours, "optimizer": {"state": {0: {"step": torch.ones(())}}}},
    "dino": lambda ours, _: {"teacher": under("backbone.", ours) | HEAD, "args": argparse.Namespace(lr=1)},
    "numpy": lambda ours, _: {"model": ours, "best": np.float64(0.9), "curve": np.arange(3)},
    "wrapped": lambda ours, _: under("_orig_mod.module.encoder.", ours),
    "averaged": lambda ours, other: {"state_dict": other, "state_dict_ema": under("module.", ours)},
    "hydra": lambda ours, _: {"state_dict": ours, "settings": [partial(torch.optim.Adam, lr=1), deque([1]), range(3)]},
    "twice": lambda ours, _: {"best": ours, "last": ours},
}


@pytest.mark.parametrize("form", FORMS)
def test_checkpoints_as_training_tools_write_them(tmp_path, form):
    ours, other = (timm.create_model("test_resnet").state_dict() for _ in range(2))
    found = loaded("test_resnet", FORMS[form](ours, other), tmp_path)
    assert all(torch.equal(value, ours[key]) for key, value in found.items())


def test_a_head_with_a_norm_goes_as_a_whole(tmp_path):
    ours = timm.create_model("levit_128s").state_dict()
    assert all(torch.equal(value, ours[key]) for key, value in loaded("levit_128s", ours, tmp_path).items())


def test_a_checkpoint_that_calls_a_function_is_refused(tmp_path):
    with pytest.raises(DistillkitError, match=r"would call builtins\.print"):
        loaded("test_resnet", {"model": timm.create_model("test_resnet").state_dict(), "hook": print}, tmp_path)


def test_two_networks_that_fit_are_ambiguous(tmp_path):
    teacher, student = (under("backbone.", timm.create_model("test_resnet").state_dict()) for _ in range(2))
    with pytest.raises(DistillkitError, match=r"several networks that fit: \['teacher'\] backbone"):
        loaded("test_resnet", {"teacher": teacher, "student": student}, tmp_path)


def test_timm_converts_the_authors_own_forms(tmp_path):
    ours = timm.create_model("test_vit", img_size=96).state_dict()
    found = loaded("test_vit", ours | {"mask_token": torch.zeros(1, 64)}, tmp_path)
    assert torch.equal(found["norm.weight"], ours["norm.weight"]) and found["pos_embed"].shape[1] == 101


def test_a_transformers_model_is_not_blamed_on_the_connection(tmp_path):
    (tmp_path / "config.json").write_text('{"architectures": ["Dinov2Model"], "model_type": "dinov2"}')
    with pytest.raises(DistillkitError, match="not a timm model") as caught:
        build_encoder(Teacher(backbone=f"local-dir:{tmp_path}"), False)
    assert "connection" not in str(caught.value)


@pytest.mark.parametrize(
    "form",
    ["scripted", "traced", "exported", "exported_module", "bounded", "frozen_half", "half", "insists_on_half", "views"],
)
@pytest.mark.filterwarnings("ignore")
def test_a_function_may_return_any_form_of_module(originals, tmp_path, form):
    overrides = {"data.root": originals, "teacher.backbone": f"{PLUGINS}:{form}", "student": TINY | {"size": 32}}
    int8 = {"runtime.teacher_precision": "int8"} if form == "exported" else {}
    run("aml/own-teacher", tmp_path, overrides | {"phases.distill": {"steps": 2, "batch": 3}} | int8)
    images = [picture(scene, size=(48, 48)) for scene in range(5)]
    expected = own_teacher()[0]((torch.tensor(np.stack(images)).permute(0, 3, 1, 2) / 255 - 0.5) / 0.25)
    found = load_model(tmp_path / "teacher", trust_code=PLUGINS).embed(images)
    np.testing.assert_allclose(found, torch.nn.functional.normalize(expected).detach(), atol=3e-3)


@pytest.mark.filterwarnings("ignore")
def test_the_weights_in_a_frozen_graph_decide_its_space(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import torch\n"
        "def teacher():\n"
        "    module = torch.jit.freeze(torch.jit.script(torch.nn.Conv2d(3, 4, 1).eval()))\n"
        "    return module, {'size': 16, 'mean': (0, 0, 0), 'std': (1, 1, 1)}"
    )
    first, second = (build_encoder(Teacher(backbone=f"{tmp_path}/mine.py:teacher"), False) for _ in range(2))
    give_own_space(first), give_own_space(second)
    assert first.spec.space != second.spec.space


def published(folder, crop_mode, crop_pct, shape):
    model = timm.create_model("test_resnet").eval()
    config = model.pretrained_cfg | {"crop_mode": crop_mode, "crop_pct": crop_pct, "input_size": (3, *shape)}
    (folder / "config.json").write_text(json.dumps({"architecture": "test_resnet", "pretrained_cfg": config}))
    save_file(model.state_dict(), folder / "model.safetensors")
    return f"local-dir:{folder}", timm.data.create_transform(**timm.data.resolve_data_config(pretrained_cfg=config))


@pytest.mark.parametrize("shape", [(48, 48), (64, 32), (36, 60)])
@pytest.mark.parametrize("crop_pct", [0.8, 1, 1.15])
@pytest.mark.parametrize("crop_mode", ["center", "squash", "border"])
def test_preprocessing_is_timms_in_evaluation_and_in_training(tmp_path, crop_mode, crop_pct, shape):
    backbone, transform = published(tmp_path, crop_mode, crop_pct, shape)
    rule = build_encoder(Teacher(backbone=backbone), False).spec.preprocessing
    for size in ((301, 200), (95, 260)):
        image = picture(3, size=size)
        expected = transform(image) * 0.5 + 0.5
        assert (torch.tensor(rule.pixels(image)).permute(2, 0, 1) / 255 - expected).abs().max() < 2.1 / 255
        source = torch.tensor(np.asarray(image)).permute(2, 0, 1)
        view = render(ViewPlan({}), {}, {0: source}, range(1), 1, rule)[0, 0]
        assert (view - expected).abs().mean() < 0.02


def test_a_padding_teacher_that_is_not_square_is_distilled_and_exported(originals, tmp_path):
    backbone, _ = published(tmp_path, "border", 1, (64, 32))
    overrides = {"data.root": originals, "teacher.backbone": backbone, "student": TINY | {"size": 24}}
    metrics = run("aml/own-teacher", tmp_path / "run", overrides | {"phases.distill.steps": 2})
    assert "naive" in metrics["retrieval"] and read_log(tmp_path / "run")[-1]["grad_norm"] > 0
    export(tmp_path / "run/student", tmp_path / "a.onnx")
    exported, student = load_model(tmp_path / "a.onnx"), load_model(tmp_path / "run/student")
    assert isinstance(student, TorchModel) and exported.spec.preprocessing.shape == (48, 24)
    np.testing.assert_allclose(exported.embed(picture(1)), student.embed(picture(1)), atol=1e-4)
