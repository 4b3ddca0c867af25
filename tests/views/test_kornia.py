"""kornia's augmentations as view steps."""

import kornia.augmentation as K
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import PLUGINS, loop_of, picture, read_log

from distillkit import DistillkitError, check, run
from distillkit.data.items import Item
from distillkit.errors import Interrupted
from distillkit.models.spec import Preprocessing
from distillkit.recipe.plugins import reference_to
from distillkit.recipe.validation import parameters_of
from distillkit.views.plan import ViewPlan
from distillkit.views.render import render

ITEMS = [Item(str(number)) for number in range(4)]
SOURCES = {row: torch.tensor(np.asarray(picture(row, size=(200, 200)))).permute(2, 0, 1) for row in range(4)}
# One needs a diffusion model, and the other segmentation masks.
NEED_MORE_THAN_IMAGES = ("RandomDissolving", "RandomTransplantation")
AUGMENTATIONS = [
    name
    for name, cls in vars(K).items()
    if "._2d." in getattr(cls, "__module__", "") and "Base" not in name and name not in NEED_MORE_THAN_IMAGES
]
REQUIRED = {
    **{"size": [40, 40], "max_size": 40, "degrees": 30, "shear": [-20, 20], "times": [1, 3], "angle": 35},
    **{"kernel_size": 5, "sigma": [1, 2], "direction": 0.5, "mean": [0.2, 0.2, 0.2], "std": [0.8, 0.8, 0.8]},
    **{"center_x": [-0.3, 0.3], "center_y": [-0.3, 0.3], "gamma": [0.9, 1.0], "n": 2, "m": 10},
}
SPECIAL = {"RandomTranslate": {"translate_x": [-0.2, 0.2]}}


def rendered(plan, size, seed=0, rows=range(4), **rule):
    preprocessing = Preprocessing(size=size, mean=(0, 0, 0), std=(1, 1, 1), **rule)
    return render(plan, plan.draw(seed, ITEMS), SOURCES, rows, 4, preprocessing).flatten(0, 1)


def shrunk(views, size):
    return F.interpolate(views, size, mode="bilinear", antialias=True)


def plan_of(name, **options):
    return ViewPlan({"crop": {}, "mine": {"type": f"kornia.augmentation{name}", "p": 1, **options}}, 2, size=64)


@pytest.mark.parametrize("name", [*AUGMENTATIONS, "auto.RandAugment", "auto.TrivialAugment", "auto.AutoAugment"])
def test_each_is_coupled_and_the_same_in_any_micro_batch(name):
    module, _, name = f".{name}".rpartition(".")
    parameters = parameters_of(getattr(K.auto if module else K, name)).values()
    options = {option.name: REQUIRED[option.name] for option in parameters if option.default is option.empty}
    plan, state = plan_of(f"{module}:{name}", **options, **SPECIAL.get(name, {})), torch.get_rng_state()
    large = rendered(plan, 64)
    assert torch.equal(state, torch.get_rng_state()) and 0 <= large.min() <= large.max() <= 1
    torch.testing.assert_close(rendered(plan, 24), shrunk(large, 24))
    torch.testing.assert_close(torch.cat([rendered(plan, 64, rows=rows) for rows in (range(1), range(1, 4))]), large)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("RandomAffine", {"degrees": 40, "translate": [0.2, 0.2]}),
        ("RandomElasticTransform", {"kernel_size": [15, 15], "sigma": [4, 4], "alpha": [3, 3]}),
        ("ColorJiggle", {"brightness": 0.4, "hue": 0.3}),
        ("RandomPosterize", {"bits": [1, 2]}),
    ],
)
@pytest.mark.parametrize("zoom", [1, 1.5])
def test_both_networks_train_on_one_augmented_view(recipe, name, options, zoom):
    def views(**changes):
        steps = {"jitter": None, "mixup": None, "mine": {"type": f"kornia.augmentation:{name}", "p": 1} | options}
        loop = loop_of(
            recipe, "distill", overrides={"student.size": 16, "phases.distill.views": {"steps": steps | changes}}
        )
        teacher, student = (loop.networks[role].spec for role in ("teacher", "student"))
        batch, student = loop.batches.load(0), student.zoomed_into(teacher, zoom)
        return batch.render("teacher", batch.rows, teacher.preprocessing), batch.render(
            "student", batch.rows, student.preprocessing
        )

    (teacher, student), (plain, _) = views(), views(mine={"type": "flip", "p": 0})
    edge = round(8 * (zoom - 1))
    assert (student - shrunk(teacher, 16 + 2 * edge)[..., edge : edge + 16, edge : edge + 16]).abs().max() < 1e-5
    assert (teacher - plain).abs().mean() > 0.02


def test_a_mix_takes_the_next_image_and_kornias_probability_is_the_default():
    plain, mixed = (
        rendered(ViewPlan({"crop": {}}, 2), 64),
        rendered(plan_of(":RandomMixUpV2", lambda_val=[0.5, 0.5]), 64),
    )
    torch.testing.assert_close(mixed, (plain + plain.roll(-2, 0)) / 2)
    drawn = ViewPlan({"grey": {"type": "kornia.augmentation:RandomGrayscale"}}, 500, 16).draw(0, ITEMS)
    assert drawn["grey"]["on"].mean() == pytest.approx(0.1, abs=0.03)


class Inverts(K.RandomInvert):
    def __init__(self):
        super().__init__()


class Mixes(K.ImageSequential):
    def __init__(self):
        super().__init__(K.RandomMixUpV2(lambda_val=(0.5, 0.5), p=1.0))


@pytest.mark.parametrize("cls", [Inverts, Mixes])
def test_a_subclass_applies_to_every_view_that_p_says(cls):
    plain, plan = rendered(ViewPlan({"crop": {}}, 4), 64), {"crop": {}, "mine": {"type": reference_to(cls), "p": 1}}
    expected = 1 - plain if cls is Inverts else (plain + plain.roll(-4, 0)) / 2
    torch.testing.assert_close(rendered(ViewPlan(plan, 4, 64), 64), expected)


def test_a_resumed_run_ends_with_the_same_weights(recipe, tmp_path, monkeypatch, cold_cache):
    steps = {
        "affine": {"type": K.RandomAffine, "degrees": 30},
        "some_of": {"steps": {"plasma": {"type": "kornia.augmentation:RandomPlasmaShadow", "p": 1}}},
    }
    overrides = {"phases.distill": {"views": {"steps": steps}, "losses": {"x": {"type": f"{PLUGINS}:Trouble"}}}}
    overrides["runtime.cache_gb"] = 0
    run(recipe, tmp_path / "calm", overrides)
    monkeypatch.setenv("TROUBLE", "SIGINT@1")
    with pytest.raises(Interrupted):
        run(recipe, tmp_path / "stopped", overrides)
    run(recipe, tmp_path / "stopped", overrides)
    assert any(line.get("resumed_at") == 2 for line in read_log(tmp_path / "stopped"))
    calm, stopped = ((tmp_path / name / "student/model.safetensors").read_bytes() for name in ("calm", "stopped"))
    assert calm == stopped


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"type": "kornia.augmentation:RandomPosterise"}, "did you mean 'RandomPosterize'"),
        ({"type": "kornia.augmentation:RandomPosterize", "bit": 3}, r"mine\.bit: unknown key; did you mean 'bits'"),
        ({"type": "kornia.augmentation:RandomPosterize", "bits": 99}, "RandomPosterize refuses"),
        ({"type": "kornia.augmentation:RandomPosterize", "p": 2}, r"mine\.p: should be less"),
        ({"type": "kornia.augmentation:RandomRotation"}, "degrees"),
        ({"type": "kornia.augmentation:RandomJigsaw", "grid": [5, 5]}, "RandomJigsaw fails on views of 48 px"),
        ({"type": "kornia.augmentation:RandomRotation3D", "degrees": 5}, "not a subclass of distillkit.ViewStep"),
    ],
)
def test_mistakes_are_named(recipe, entry, message):
    with pytest.raises(DistillkitError, match=message):
        check(recipe, {"phases.distill.views.steps.mine": entry})
