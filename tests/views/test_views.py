import numpy as np
import pytest
import torch
from helpers import picture
from hypothesis import given
from hypothesis import strategies as st
from kornia.enhance import adjust_hue
from PIL import Image
from torchvision.transforms import RandomResizedCrop

from distillkit.data.items import Item
from distillkit.models.spec import Preprocessing
from distillkit.views.colour import shift_hue
from distillkit.views.plan import ViewPlan
from distillkit.views.registry import BUILT_IN
from distillkit.views.render import render

AML = {"crop": {}, "flip": {}, "jitter": {}, "mixup": {"alpha": 2}}
ITEMS = [Item(str(number), aspect=1.5) for number in range(5)]
SOURCES = {row: torch.tensor(np.asarray(picture(row, size=(600, 400)))).permute(2, 0, 1) for row in range(5)}


def at(size):
    return Preprocessing(size=size, mean=(0, 0, 0), std=(1, 1, 1))


def views_at(plan, size, seed=0, rows=range(5), sources=SOURCES):
    return render(plan, plan.draw(seed, ITEMS), sources, rows, 5, at(size))


def shrunk(views, size):
    return torch.nn.functional.interpolate(views.flatten(0, 1), size, mode="bilinear", antialias=True).unflatten(
        0, (5, -1)
    )


def test_the_students_view_is_the_teachers_shrunk():
    plan = ViewPlan(AML, 4)
    teacher = shrunk(views_at(plan, 192), 64)
    assert (views_at(plan, 64) - teacher).abs().mean() < 0.004
    assert (views_at(plan, 64, seed=1) - teacher).abs().mean() > 0.05


@pytest.mark.parametrize("name", [name for name in BUILT_IN if name != "some_of"])
def test_each_step_edits_alike_at_both_sizes_and_in_any_piece(name):
    plan = ViewPlan({"first": {"type": "crop"}, name: {"p": 1}}, 2)
    large, unedited = views_at(plan, 128), views_at(ViewPlan({"first": {"type": "crop"}}, 2), 128)
    assert large.min() >= 0 and large.max() <= 1 + 1e-6 and not torch.equal(large, unedited)
    assert (shrunk(large, 16) - shrunk(views_at(plan, 64), 16)).abs().mean() < 0.015
    pieces = [views_at(plan, 128, rows=rows) for rows in (range(1), range(1, 3), range(3, 5))]
    torch.testing.assert_close(torch.cat(pieces), large)


def test_partners_of_partners_reach_a_piece():
    plan = ViewPlan({"crop": {}, "paste": {}, "mixup": {"alpha": 5}}, 2)
    for rows in (range(4, 5), range(1, 5)):
        torch.testing.assert_close(views_at(plan, 32, rows=rows), views_at(plan, 32)[rows.start :])


def test_mixup_takes_the_next_images_view():
    plan = ViewPlan(AML, 3)
    plain = views_at(ViewPlan({name: AML[name] for name in list(AML)[:-1]}, 3), 32)
    drawn = plan.draw(0, ITEMS)["mixup"]
    share = torch.tensor(drawn["lambda"])[..., None, None, None]
    torch.testing.assert_close(views_at(plan, 32), share * plain + (1 - share) * plain[drawn["partner"][:, 0]])
    assert drawn["partner"][:, 0].tolist() == [1, 2, 3, 4, 0]


def test_an_unaugmented_view_is_as_sharp_as_the_evaluations():
    noise = np.random.default_rng(0).integers(0, 256, (256, 384, 3), np.uint8)
    sources = dict.fromkeys(range(5), torch.tensor(noise).permute(2, 0, 1))
    view = views_at(ViewPlan({}), 56, sources=sources)[0, 0].permute(1, 2, 0).numpy() * 255
    assert np.abs(view - at(56).pixels(Image.fromarray(noise)))[1:-1, 1:-1].max() < 1.5


def test_the_hue_shift_is_kornias():
    torch.manual_seed(0)
    images, turns = torch.randint(0, 6, (8, 3, 32, 32)) / 5, torch.linspace(-0.5, 0.5, 8)
    torch.testing.assert_close(shift_hue(images, turns), adjust_hue(images, turns * 2 * torch.pi), atol=1e-5, rtol=0)


def test_crops_follow_torchvisions_distribution():
    torch.manual_seed(0)
    theirs = np.array([RandomResizedCrop.get_params(SOURCES[0], (0.08, 1), (3 / 4, 4 / 3))[2:] for _ in range(3000)])
    boxes = ViewPlan({"crop": {}}, 3000).draw(0, ITEMS[:1])["crop"]["box"][0]
    ours = ((boxes[:, 2:] - boxes[:, :2]) * (600, 400))[:, ::-1]
    np.testing.assert_allclose(*(np.quantile(sides, [0.1, 0.5, 0.9], axis=0) for sides in (ours, theirs)), rtol=0.05)


@given(
    st.integers(0, 2**60), st.lists(st.floats(1e-3, 1e3), min_size=1, max_size=4), st.integers(0, 3), st.integers(1, 4)
)
def test_drawn_parameters_keep_their_promises(seed, aspects, picks, count):
    group = {"n": picks, "steps": {"grey": {}, "pad": {}, "blur": {}}}
    plan, items = ViewPlan(AML | {"some_of": group}, count), [Item("", aspect=aspect) for aspect in aspects]
    views = plan.draw(seed, items)
    np.testing.assert_equal(views, plan.draw(seed, items))
    for box in (views["crop"]["box"], views["some_of.pad"]["box"]):
        assert box.shape == (len(items), count, 4) and (box >= 0).all() and (box <= 1).all()
        assert (box[..., 2:] > box[..., :2]).all()
    assert (sum(views[f"some_of.{name}"]["on"].astype(int) for name in group["steps"]) == picks).all()
