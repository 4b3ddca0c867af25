import os
import shutil

import numpy as np
import pytest
import torch
from helpers import encoder, loop_of, picture, save

from distillkit import load_image
from distillkit.cache import Cache
from distillkit.data import decoded
from distillkit.data.items import Item
from distillkit.files import digest, file_digest
from distillkit.training import targets

REUSE = {"phases.distill.reuse": 3, "phases.distill.steps": 6}


@pytest.fixture
def teacher_passes(monkeypatch, cold_cache):
    passes, compute = [], targets.FrozenTeacher._embed
    monkeypatch.setattr(targets.FrozenTeacher, "_embed", lambda *given: passes.append(1) or compute(*given))
    return passes


def loop_for(recipe, overrides, teacher=None):
    networks = {"teacher": teacher or encoder(size=48, dim=16), "student": encoder(dim=16)}
    return loop_of(recipe, "distill", networks, REUSE | overrides)


def trained(recipe, overrides, teacher=None):
    list((loop := loop_for(recipe, overrides, teacher)).run())
    return loop.networks["student"].fingerprint()


def test_each_view_is_embedded_once_and_shared_with_other_recipes(recipe, teacher_passes):
    assert sorted(map(loop_for(recipe, {}).batches.position, range(6))) == [0, 0, 0, 1, 1, 1]
    cached = trained(recipe, {})
    trained(recipe, {"phases.distill.lr": 0.1, "phases.distill.losses.relational_ss": None})
    assert len(teacher_passes) == 2
    assert trained(recipe, {"runtime.cache_gb": 0}) == cached and len(teacher_passes) == 8


@pytest.mark.parametrize(
    "change",
    [{"seed": 1}, {"runtime.precision": "bf16"}, {"phases.distill.views.steps.jitter.hue": 0.2}, "weights", "size"],
)
def test_a_change_never_hits_a_stale_entry(recipe, teacher_passes, change):
    trained(recipe, {})
    teacher = encoder(size=40 if change == "size" else 48, dim=16)
    teacher.projection.bias.data += 1e-3 * (change == "weights")
    trained(recipe, change if isinstance(change, dict) else {}, teacher)
    assert len(teacher_passes) == 4


def test_a_changed_image_is_noticed_despite_its_old_timestamp(recipe, photos, teacher_passes, tmp_path, monkeypatch):
    monkeypatch.setattr("distillkit.data.inspection.SETTLED_NANOSECONDS", 0)
    overrides = {"data.root": shutil.copytree(photos, tmp_path / "photos")}
    trained(recipe, overrides)
    path = tmp_path / loop_for(recipe, overrides).batches.load(0).items[2].key
    before = path.stat()
    os.utime(save(picture(77), path), ns=(before.st_atime_ns, before.st_mtime_ns))
    trained(recipe, overrides)
    assert len(teacher_passes) == 3


def test_a_damaged_entry_is_recomputed(recipe, teacher_passes, cold_cache):
    expected = trained(recipe, {})
    first, second = (cold_cache / "arrays").iterdir()
    data = bytearray(first.read_bytes())
    data[400] ^= 1
    first.write_bytes(data), second.write_bytes(b"")
    assert trained(recipe, {}) == expected and len(teacher_passes) == 4


def test_the_cache_drops_the_least_recently_used(cold_cache):
    cache, keys, folder = Cache(50e-6), [digest(number) for number in range(12)], cold_cache / "arrays"
    folder.mkdir()
    np.savez(users := folder / "mine.npz", np.arange(3))
    os.utime(users, (0, 0))
    for number, key in enumerate(keys):
        cache.write(key, np.zeros(10_000, np.uint8), 1)
        os.utime(folder / f"{key}.npz", (number, number))
        assert cache.read(keys[0])
    assert sum(path.stat().st_size for path in folder.iterdir()) <= 50_000
    assert cache.read(keys[11]) and not cache.read(keys[1]) and users.exists()


@pytest.mark.parametrize(("bar", "precision"), [(0.995, "int8"), (1.1, "fp32")])
def test_int8_targets_are_used_only_if_they_pass_the_check(recipe, cold_cache, monkeypatch, bar, precision):
    monkeypatch.setattr(targets, "MIN_INT8_COSINE", bar)
    loop = loop_for(recipe, {"runtime.teacher_precision": "int8"})
    batch, teacher = loop.batches.load(0), loop.networks["teacher"]
    found = loop.teacher.targets(batch).embedding.flatten(0, 1)
    exact = teacher(batch.render("teacher", batch.rows, teacher.spec.preprocessing)).embedding
    assert loop.teacher.precision == precision and (found * exact).sum(1).min() > 0.995
    assert torch.allclose(found, exact, atol=1e-5) == (precision == "fp32")


@pytest.mark.parametrize(("gigabytes", "decodes"), [(1, 0), (1e-4, 5)])
def test_large_photos_are_decoded_once_if_they_all_fit(recipe, cold_cache, monkeypatch, gigabytes, decodes):
    loads, load = [], decoded.load_item
    monkeypatch.setattr(decoded, "LARGE_FILE_BYTES", 0)
    monkeypatch.setattr(decoded, "load_item", lambda *given: loads.append(1) or load(*given))
    batches = loop_for(recipe, {"runtime.cache_gb": gigabytes}).batches
    first, again = batches.load(0), batches.load(0)
    assert len(loads) == 5 + decodes
    assert {path.stat().st_mode & 0o077 for path in cold_cache.glob("arrays/*")} == (set() if decodes else {0})
    assert all(torch.equal(first.sources[row], again.sources[row]) for row in range(5))


def test_kept_pixels_are_those_of_a_fresh_decode_at_every_size(tmp_path, cold_cache, monkeypatch):
    monkeypatch.setattr(decoded, "LARGE_FILE_BYTES", 0)
    path = save(picture(1, size=(800, 640)), tmp_path / "a.jpg")
    item, decoder = Item(str(path), digest=file_digest(path)), decoded.Decoder(Cache(1), 1)
    for at_least in (70, 80, 81, 160, 640, 70):
        assert np.array_equal(decoder.load(item, at_least), load_image(path, at_least))
    assert len(list((cold_cache / "arrays").iterdir())) == 3
