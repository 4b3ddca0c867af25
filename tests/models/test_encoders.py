import json
import pickle

import numpy as np
import pytest
import timm
import torch
from helpers import encoder, picture, python, save
from safetensors.torch import save_file
from torchvision import transforms

from distillkit import DistillkitError, load_model
from distillkit.models.build import build_encoder
from distillkit.models.packing import PackedConv
from distillkit.models.pooling import GeM
from distillkit.models.projection import principal_components, whitening
from distillkit.models.saved import save_encoder
from distillkit.models.spec import PartSpec
from distillkit.models.torch_model import TorchModel, as_images, frozen_copy
from distillkit.recipe.schema import Teacher

BACKBONES = {
    "resnet18": (64, 128, 256, 512),
    "resnet50": (256, 512, 1024, 2048),
    "resnet101": (256, 512, 1024, 2048),
    "mobilenetv3_small_100": (16, 24, 48, 576),
    "convnext_atto": (40, 80, 160, 320),
    "vit_tiny_patch16_224": (192,) * 4,
    "swin_tiny_patch4_window7_224": (96, 192, 384, 768),
}


@pytest.mark.parametrize("backbone", BACKBONES)
def test_a_backbone_embeds_gives_stages_folds_and_is_saved(backbone, tmp_path):
    model, images = encoder(backbone, 72, pool="gem", dim=24), torch.rand(2, 3, 72, 72)
    with torch.no_grad():
        plain, staged, folded = model(images), model(images, stages=True), frozen_copy(model)
    assert model.stage_channels() == BACKBONES[backbone]
    torch.testing.assert_close(plain.embedding.norm(dim=1), torch.ones(2))
    torch.testing.assert_close(staged.embedding, plain.embedding)
    torch.testing.assert_close(folded(images).embedding, plain.embedding, atol=1e-4, rtol=0)
    assert not any(isinstance(module, torch.nn.BatchNorm2d) for module in folded.modules())
    save_encoder(model, tmp_path)
    pixels = torch.tensor(model.spec.preprocessing.pixels(picture(1))).permute(2, 0, 1)[None] / 255
    np.testing.assert_allclose(
        load_model(tmp_path, "cpu").embed([picture(1)]), model(pixels).embedding.detach(), atol=1e-4
    )


@pytest.mark.parametrize(
    ("pool", "formula"),
    [
        ("avg", lambda maps: maps.mean((2, 3))),
        ("max", lambda maps: maps.amax((2, 3))),
        ("gem", lambda maps: (maps**3).mean((2, 3)) ** (1 / 3)),
    ],
)
def test_pooling(pool, formula):
    output = encoder(size=96, pool=pool)(torch.rand(2, 3, 96, 96), stages=True)
    torch.testing.assert_close(output.raw, formula(output.stages[3]))


@pytest.mark.parametrize("size", [(500, 333), (61, 90), (1, 1), (4000, 3)])
def test_preprocessing_is_torchvisions(size):
    image = picture(4, size=size)
    expected = transforms.CenterCrop(56)(transforms.Resize(64)(image))
    found = encoder(size=56, pool="gem").spec.preprocessing.pixels(image)
    assert np.abs(found.astype(int) - np.asarray(expected)).max() <= 1


def test_a_timm_model_is_taken_as_it_is(tmp_path):
    original = timm.create_model("test_vit").eval()
    save_file(original.state_dict(), tmp_path / "weights.safetensors")
    save_encoder(build_encoder(Teacher(backbone="test_vit", weights=tmp_path / "weights.safetensors"), False), tmp_path)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(original))
    expected = original.forward_head(original.forward_features(transform(picture(1))[None]), pre_logits=True)
    assert load_model(tmp_path).embed(picture(1))[0] @ (expected[0] / expected.norm()).detach().numpy() > 0.99999


def test_weights_that_do_not_fit_are_refused(tmp_path):
    torch.save(timm.create_model("test_vit").state_dict(), tmp_path / "other.pt")
    torch.save({"code": pytest.Item}, tmp_path / "pickle.pt")
    for name, message in (("other.pt", "missing: conv1.*unexpected: cls_token"), ("pickle.pt", "plain tensors")):
        with pytest.raises(DistillkitError, match=message):
            build_encoder(Teacher(backbone="test_resnet", weights=tmp_path / name), False)


@pytest.mark.parametrize(("images", "dim"), [(5, 32), (5, 64), (200, 80)])
def test_the_projection_starts_well_with_few_images(images, dim):
    torch.manual_seed(0)
    features = torch.rand(images, 64)
    weight, bias = principal_components(features, dim)
    assert torch.linalg.matrix_rank(weight) == min(dim, 64)
    torch.testing.assert_close(
        torch.pdist(features.double() @ weight.T + bias), torch.pdist(features.double()), rtol=0.01, atol=0
    )


def test_whitening_evens_out_the_variances():
    torch.manual_seed(0)
    features = torch.randn(4000, 6) * torch.arange(1, 7) + 3
    weight, bias = whitening(features, 4)
    variances = torch.arange(6.0, 0, -1).double().square()
    expected = (variances / (variances + variances.mean() / 5))[:4].diag()
    torch.testing.assert_close((features.double() @ weight.T + bias).T.cov(), expected, atol=0.03, rtol=0)


def test_a_saved_model_loads_offline_in_a_new_process(finished, tmp_path):
    path = save(picture(3), tmp_path / "a.png")
    script = "import sys, distillkit; print(distillkit.load_model(sys.argv[1]).embed(sys.argv[2:]).tolist())"
    result = python("-c", script, finished / "student", path, env={"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path)})
    np.testing.assert_allclose(json.loads(result.stdout), load_model(finished / "student").embed([path]), atol=1e-6)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("backbone", ["resnet18", "mobilenetv3_small_100", "convnext_atto", "vit_tiny_patch16_224"])
def test_packed_convolutions_give_the_plain_result_at_any_batch_and_after_pickling(backbone):
    plain = encoder(backbone, 64)
    model, pixels = TorchModel(plain), np.random.default_rng(0).integers(0, 256, (3, 64, 64, 3), np.uint8)
    assert any(isinstance(layer, PackedConv) for layer in model.encoder.modules())
    expected = plain(as_images(pixels, plain.device)).embedding.detach().numpy()
    for count in (3, 1, 3):
        np.testing.assert_allclose(model.embed_pixels(pixels[:count]), expected[:count], atol=1e-5)
        model = pickle.loads(pickle.dumps(model)) if count == 1 else model


@pytest.mark.parametrize("power", [1, 3])
def test_earlier_stages_are_pooled_as_the_model_says(power):
    model, images = encoder(pool="avg"), torch.rand(2, 3, 32, 32)
    pooling, spec = (GeM(), PartSpec(type="gem")) if power == 3 else (model.pooling, model.spec.pool)
    model.set_pooling(pooling, spec, (2, 3), spec.type)
    output = model(images, stages=True)
    pooled, maps = output.raw, output.maps
    parts = [torch.nn.functional.normalize(stage.pow(power).mean((2, 3)).pow(1 / power)) for stage in maps[1:]]
    torch.testing.assert_close(pooled, torch.cat(parts, 1), atol=1e-5, rtol=0)
