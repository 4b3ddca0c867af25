"""The recommended recipes, trained as they are shipped but for the networks' size and the number of steps."""

import numpy as np
import pytest
from helpers import RUNTIME, TINY, flat_folder, read_log, save
from PIL import Image

from distillkit import load_model, run
from distillkit.tasks.query_layouts import LAYOUTS

SIDE = 128


def weave(kind, shot):
    """Fine stripes all over. Shrunk whole to a quarter they turn grey, but any part shows them."""
    rng, (rows, columns) = np.random.default_rng(kind), np.indices((SIDE, SIDE))
    angle, colour = rng.uniform(0, np.pi), rng.uniform(-1, 1, 3)
    wave = np.sin((rows * np.cos(angle) + columns * np.sin(angle)) * 2 * np.pi / rng.uniform(6, 8) + shot)
    return Image.fromarray((127 + 120 * wave[..., None] * colour).astype(np.uint8))


def frame(kind, shot):
    """A grey middle, and around it a colour that any size shows."""
    colour = np.random.default_rng(kind).uniform(0, 240, 3) + shot * 3
    image = Image.new("RGB", (SIDE, SIDE), tuple(colour.astype(int)))
    image.paste("grey", (SIDE // 6, SIDE // 6, SIDE - SIDE // 6, SIDE - SIDE // 6))
    return image


@pytest.mark.parametrize(("draw", "zooms"), [(weave, True), (frame, False)])
def test_the_query_model_zooms_only_where_that_pays(tmp_path, draw, zooms):
    for kind, shot in np.ndindex(30, 4):
        save(draw(kind, shot), tmp_path / f"photos/{kind}/{shot}.png")
    overrides = {
        "data.root": tmp_path / "photos",
        "teacher": TINY | {"size": 112, "dim": 32},
        "student.size": 32,
        "phases.teacher": {"steps": 4},
        "phases.distill": {"steps": 60, "batch": 16},
        "runtime": RUNTIME,
    }
    auto = run("best/asymmetric-small", tmp_path / "auto", overrides)
    other = run("best/asymmetric-small", tmp_path / "other", overrides | {"student.zoom": 1 if zooms else 2})
    assert (auto["phases"]["distill"]["zoom"] > 1) == zooms
    assert auto["retrieval"]["asymmetric"]["map"] > other["retrieval"]["asymmetric"]["map"] + 0.1
    assert load_model(tmp_path / "auto/student").spec.preprocessing.zoom == auto["phases"]["distill"]["zoom"]


def test_the_copy_detector_learns(tmp_path):
    overrides = {"student": TINY | {"size": 32}, "phases.joint": {"steps": 120, "batch": 32}, "runtime": RUNTIME}
    metrics = run(
        "best/copies-small",
        tmp_path / "run",
        overrides | {"data.root": flat_folder(tmp_path / "photos", 120)},
    )
    losses, scores = [line["loss"] for line in read_log(tmp_path / "run")], metrics["retrieval"]
    assert np.mean(losses[-10:]) < 0.95 * np.mean(losses[:10])
    edited = [top1 for edit, top1 in scores["student"]["top1_by_edit"].items() if edit not in LAYOUTS]
    assert np.mean(edited) > 0.5  # of 29 originals
    spec = load_model(tmp_path / "run/student").spec
    assert spec.extra_stages == (2, 3) and [part.type for part in spec.postprocess] == ["whiten", "background"]
