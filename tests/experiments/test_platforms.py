"""Machines and file systems that differ from the usual one."""

import json
import os
import shutil
import sys

import numpy as np
import pytest
import torch
from helpers import AML, PLUGINS, TINY, class_folders, cli, encoder, picture, python, write_yaml

from distillkit import run
from distillkit.evaluation import neighbours
from distillkit.models.torch_model import TorchModel, as_images


def test_with_the_cache_off_nothing_is_stored(copies_recipe, tmp_path, cold_cache):
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    command = "-m", "distillkit", "compare", copies_recipe, "--seeds=1", "--set=runtime.cache_gb=0"
    assert python(*command, "--out", tmp_path / "out", env={"TMPDIR": str(scratch)}).returncode == 0
    assert not cold_cache.exists() and not list(scratch.glob("distillkit*"))


def test_a_cache_that_cannot_be_written_stops_nothing(recipe, copies_recipe, tmp_path, monkeypatch):
    (tmp_path / "home").write_text("a file, since root may write to any folder")
    monkeypatch.setenv("DISTILLKIT_CACHE", str(tmp_path / "home/cache"))
    assert cli("compare", recipe, "--seeds", 1, "--out", tmp_path / "compared").exit_code == 0
    assert run(copies_recipe, tmp_path / "copies")["data"]["queries"] == 24


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_every_command_in_a_folder_whose_name_is_not_utf8(tmp_path, monkeypatch):
    name = os.fsdecode(b"caf\xe9 %20")
    photos = class_folders(tmp_path / name / "photos", 10)
    for number, folder in enumerate(list(photos.iterdir())):
        folder.rename(photos / f"{name}{number}")
    monkeypatch.chdir(photos.parent)
    monkeypatch.setenv("DISTILLKIT_CACHE", str(photos.parent / "cache"))
    shutil.copy(PLUGINS, "mine.py")
    write_yaml(photos.parent / "base.yaml", AML | {"data": {"root": "photos"}})
    own = {"teacher": {"backbone": "mine.py:own_teacher"}, "student": TINY}
    loss = {"phases": {"distill": {"losses": {"mine": {"type": "mine.py:Sharper"}}}}}
    ranges = {"tune": {"ranges": {"phases.distill.lr": {"low": 1e-4, "high": 0.1}}}}
    write_yaml(recipe := photos.parent / f"{name}.yaml", {"extends": "base.yaml"} | own | loss | ranges)
    here, trust = photos.parent, ("--trust-code", "mine.py")
    for command in [
        ("check", recipe),
        ("run", recipe, "--out", here / name),
        ("run", here / name / "recipe.yaml", "--out", here / name),
        ("evaluate", here / name, *trust),
        ("compare", recipe, "base.yaml", "--seeds", 1, "--out", here / "compared"),
        ("tune", recipe, "--trials", 1, "--out", here / "tuned"),
        ("check", here / "tuned/best.yaml"),
        ("export", here / name / "teacher", "--out", here / "t.onnx", "--int8", *trust),
        ("embed", here / name / "teacher", photos, "--out", here / "e.npz", *trust),
        ("index", here / name / "teacher", here / "e.npz", "--out", here / "imported", *trust),
        ("index", here / "t.onnx", photos / f"{name}0", "--out", here / "index"),
        ("index", here / "t.onnx", photos / f"{name}1", "--out", here / "index"),
        ("calibrate", here / "index", photos / f"{name}2", "--false-match-rate", 0.5),
        ("duplicates", here / "index"),
        ("search", here / "index", photos / f"{name}0", "--html", here / "sheet.html"),
    ]:
        result = cli(*command)
        assert result.exit_code == 0, (command, result.stderr)
    query = photos / f"{name}0" / "1.png"
    found = json.loads(cli("search", here / "imported", query, "--json", *trust).stdout)
    assert found["matches"][0]["path"] == str(query)


@pytest.mark.parametrize("operator", ["_reorder_convolution_weight", "_convolution_pointwise"])
def test_models_run_without_torchs_private_operators(monkeypatch, operator):
    monkeypatch.setattr(torch.ops.mkldnn, operator, None, raising=False)
    plain, pixels = encoder(), np.asarray(picture(1, size=(32, 32)))[None].copy()
    expected = plain(as_images(pixels, plain.device)).embedding.detach()
    np.testing.assert_allclose(TorchModel(plain).embed_pixels(pixels), expected, atol=1e-5)


def test_on_macos_a_run_never_loads_faiss_and_an_index_loads_it_safely(recipe, photos, tmp_path):
    script = (
        "import os, sys, distillkit, distillkit.evaluation.neighbours as neighbours, types\n"
        "neighbours.sys = types.SimpleNamespace(platform='darwin', modules=sys.modules)\n"
        "recipe, photos, out = sys.argv[1:]\n"
        "distillkit.run(recipe, out + '/run')\n"
        "print('faiss' in sys.modules)\n"
        "distillkit.index(out + '/run/teacher', photos, out + '/index')\n"
        "print(os.environ['KMP_DUPLICATE_LIB_OK'].upper(), sys.modules['faiss'].omp_get_max_threads())"
    )
    assert python("-c", script, recipe, photos, tmp_path).stdout.split() == ["False", "TRUE", "1"]


def test_numpy_finds_the_codes_that_faiss_finds(monkeypatch):
    queries, gallery = np.split(np.random.default_rng(0).integers(256, size=(300, 32), dtype=np.uint8), [100])
    distances, rows = neighbours.two_nearest_codes(queries, gallery)
    monkeypatch.setattr(neighbours, "_openmp_clashes", lambda: True)
    found, clear = neighbours.two_nearest_codes(queries, gallery), distances[:, 0] < distances[:, 1]
    assert np.array_equal(found[0], distances) and np.array_equal(found[1][clear, 0], rows[clear, 0])


def test_torch_finds_the_neighbours_that_faiss_finds():
    queries, gallery = np.split(np.random.default_rng(0).normal(size=(300, 8)).astype(np.float32), [100])
    assert np.array_equal(neighbours._nearest_in_torch(queries, gallery, 5), neighbours.nearest(queries, gallery, 5))
