import json
import os
import shutil

import numpy as np
import pytest
from helpers import cli, encoder, flat_folder, picture, python, save

from distillkit import DistillkitError, Index, embed, index, load_model
from distillkit.ledger import claim_folder
from distillkit.models.saved import save_encoder
from distillkit.search import structure


@pytest.fixture
def gallery(tmp_path):
    return flat_folder(tmp_path / "gallery", 20)


@pytest.fixture
def built(finished, gallery, tmp_path):
    index(finished / "teacher", gallery, tmp_path / "index")
    return tmp_path / "index"


def best(folder, query, model=None):
    with Index(folder, model) as opened:
        return os.path.basename(opened.search(query, 1)[0]["matches"][0]["path"])


def changes(result):
    return {name: count for name, count in result.items() if count and name != "entries"}


def test_embed(finished, gallery, tmp_path):
    (gallery / "bad.jpg").write_bytes(b"x")
    result = cli("embed", finished / "student", gallery, "--out", tmp_path / "e.npz")
    arrays = np.load(tmp_path / "e.npz")
    assert "bad.jpg" in result.stderr and len(arrays["paths"]) == 20
    np.testing.assert_allclose(arrays["embeddings"], load_model(finished / "student").embed(arrays["paths"]), atol=1e-6)
    assert "--overwrite" in cli("embed", finished / "student", gallery, "--out", tmp_path / "e.npz").stderr


def test_search_as_json_table_and_sheet_after_a_move(finished, built, gallery, tmp_path):
    moved, bad = built.rename(tmp_path / "moved é"), tmp_path / "[b]<i>.jpg"
    bad.write_bytes(b"x")
    queries = gallery / "105.png", bad
    good, unreadable = map(json.loads, cli("search", moved, *queries, "-k", 3, "--json").stdout.splitlines())
    assert (good["status"], unreadable["status"], len(good["matches"])) == ("match", "unreadable", 3)
    assert good["matches"][0] == {"path": str(queries[0]), "score": pytest.approx(1, abs=1e-5)}
    table = cli("search", moved, *queries, "--model", finished / "student", "--html", tmp_path / "sheet.html").stdout
    assert "[b]<i>.jpg" in table and "&lt;i&gt;" in (tmp_path / "sheet.html").read_text()


@pytest.mark.parametrize("factory", [None, "HNSW8", "IVF2,Flat"])
def test_an_update_embeds_only_what_changed(finished, gallery, tmp_path, factory):
    model, out = finished / "teacher", tmp_path / "index"
    index(model, gallery, out, factory)
    elsewhere = flat_folder(tmp_path / "gallery2", 2, first=300)
    assert changes(index(model, elsewhere, out)) == {"added": 2}
    (gallery / "100.png").touch()
    assert changes(index(model, gallery, out)) == {}
    save(picture(200), gallery / "new.png"), save(picture(201), gallery / "101.png")
    (gallery / "102.png").unlink(), (gallery / "103.png").write_bytes(b"broken")
    with Index(out) as already_open:
        assert len(already_open.search(picture(1), 99)[0]["matches"]) == 22
        assert changes(index(model, gallery, out)) == {"added": 1, "changed": 1, "dropped": 1, "unreadable": 1}
        assert "102.png" not in str(already_open.search(picture(102), 99))
    assert [best(out, picture(scene)) for scene in (200, 201, 103, 300)] == ["new.png", "101.png", "103.png", "300.png"]
    assert len(list(out.glob("*.faiss"))) == 1


def test_an_emptied_or_missing_folder_loses_nothing_without_prune(finished, built, gallery):
    shutil.rmtree(gallery)
    with pytest.raises(DistillkitError, match="does not exist"):
        index(finished / "teacher", gallery, built)
    gallery.mkdir()
    with pytest.raises(DistillkitError, match=r"20 of the 20 .*--prune"):
        index(finished / "teacher", gallery, built)
    assert best(built, picture(104)) == "104.png"
    assert index(finished / "teacher", gallery, built, prune=True)["entries"] == 0
    assert Index(built).search(picture(1))[0]["status"] == "no_source"


def test_other_models_are_refused(finished, built, gallery, tmp_path):
    save_encoder(stranger := encoder(dim=16), tmp_path / "stranger")
    with pytest.raises(DistillkitError) as caught:
        Index(built, tmp_path / "stranger")
    assert stranger.spec.space in str(caught.value) and load_model(finished / "teacher").spec.space in str(caught.value)
    with pytest.raises(DistillkitError, match="not the gallery model"):
        index(finished / "student", gallery, built)
    with claim_folder(built, "index.json", False), pytest.raises(DistillkitError, match="another process"):
        index(finished / "teacher", gallery, built)
    with pytest.raises(DistillkitError, match="not empty"):
        index(finished / "teacher", gallery, gallery)
    for images, count in ((gallery, 20), (gallery / "100.png", 1)):
        assert index(tmp_path / "stranger", images, built, overwrite=True)["entries"] == count


def test_a_kill_just_before_the_commit_leaves_the_old_index(finished, built, gallery):
    save(picture(200), gallery / "new.png"), (gallery / "104.png").unlink()
    script = (
        "import os, sys, distillkit.search.store as store, distillkit\n"
        "store.Store.set = lambda *_: os._exit(9)\n"
        "distillkit.index(*sys.argv[1:])"
    )
    assert python("-c", script, finished / "teacher", gallery, built).returncode == 9
    assert best(built, picture(104)) == "104.png" and best(built, picture(200)) != "new.png"
    assert changes(index(finished / "teacher", gallery, built)) == {"added": 1, "dropped": 1}


def test_a_damaged_faiss_file_is_rebuilt(finished, built, gallery):
    next(built.glob("*.faiss")).write_bytes(b"junk")
    with pytest.raises(DistillkitError, match="rebuilds it"):
        best(built, picture(104))
    assert changes(index(finished / "teacher", gallery, built)) == {} and best(built, picture(104)) == "104.png"


def test_existing_embeddings_are_verified_and_kept(finished, gallery, tmp_path):
    model, out = finished / "teacher", tmp_path / "index"
    embed(model, gallery, tmp_path / "own.npz")
    vectors, paths = (np.load(tmp_path / "own.npz")[name] for name in ("embeddings", "paths"))
    for rows, message in (
        (np.roll(vectors, 1, 0), "order of the rows"),
        (3 * vectors, "Normalise"),
        (vectors[:, :8], "dimension 8"),
    ):
        np.savez(tmp_path / "bad.npz", embeddings=rows, paths=paths)
        with pytest.raises(DistillkitError, match=message):
            index(model, tmp_path / "bad.npz", out)
    assert not out.exists()
    assert changes(index(model, tmp_path / "own.npz", out)) == {"added": 20}
    (gallery / "104.png").unlink()
    assert changes(index(model, [tmp_path / "own.npz", gallery], out)) == changes(index(model, gallery, out)) == {}
    assert best(out, picture(104)) == "104.png"


def test_a_large_gallery_is_compressed_and_still_finds_its_neighbours(finished, tmp_path, monkeypatch):
    monkeypatch.setattr(structure, "EXACT_UP_TO", 1000)
    rng = np.random.default_rng(0)
    vectors = (rng.normal(size=(60, 16))[rng.integers(60, size=4100)] + rng.normal(size=(4100, 16)) / 2).astype(
        np.float32
    )
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    for count, kind in ((900, "IndexIDMap"), (3000, "IndexIVFPQFastScan"), (4000, "IndexIVFPQFastScan")):
        np.savez(tmp_path / "own.npz", embeddings=vectors[:count], paths=np.arange(count).astype(str))
        result = cli("index", finished / "teacher", tmp_path / "own.npz", "--out", tmp_path / "index")
        assert "unverified" in result.stderr
        with Index(tmp_path / "index") as opened:
            found = opened.search_embeddings(vectors[4000:], 10)
            assert type(opened._reader.gallery._index).__name__ == kind
        exact = np.argsort(-vectors[4000:] @ vectors[:count].T)[:, :10]
        assert np.mean([int(match["path"]) in row for matches, row in zip(found, exact) for match in matches]) >= 0.95
    for scene in (1, 2):  # the second time, an entry leaves the compressed lists
        index(finished / "teacher", save(picture(scene), tmp_path / "new.png"), tmp_path / "index")
        assert best(tmp_path / "index", picture(scene)) == "new.png"


def test_codes_that_are_too_coarse_give_way_to_finer_ones(finished, gallery, tmp_path, monkeypatch):
    monkeypatch.setattr(structure, "EXACT_UP_TO", 1000)
    rng = np.random.default_rng(0)
    vectors = rng.normal(size=(12, 16))[rng.integers(12, size=3000)] + rng.normal(size=(3000, 16)) / 30
    np.savez(
        tmp_path / "own.npz",
        embeddings=vectors / np.linalg.norm(vectors, axis=1)[:, None],
        paths=np.arange(3000).astype(str),
    )
    index(finished / "teacher", tmp_path / "own.npz", tmp_path / "index")
    with Index(tmp_path / "index") as opened:
        opened.search(picture(1))
        assert type(opened._reader.gallery._index).__name__ == "IndexIVFScalarQuantizer"


def test_calibration_sets_the_false_match_rate_and_goes_stale(finished_copies, gallery, tmp_path):
    model, out = finished_copies / "student", tmp_path / "index"
    index(model, gallery, out)  # the very originals that the model's background holds
    with Index(out) as opened:
        with pytest.raises(DistillkitError, match="needs 99 images"):
            opened.calibrate(gallery)
        with pytest.raises(DistillkitError, match="these are indexed"):
            opened.calibrate(gallery, 0.1)
        assert (
            cli("calibrate", out, flat_folder(tmp_path / "strangers", 200, 1000), "--false-match-rate", 0.1).exit_code
            == 0
        )
        fresh = opened.search((picture(scene) for scene in range(2000, 2300)), verify=False)
        assert 0.04 < np.mean([result["status"] == "match" for result in fresh]) < 0.17
        copies = opened.search((picture(scene, size=(50, 45)) for scene in range(100, 120)), verify=False)
        assert np.mean([f"{100 + n}.png" in str(result["matches"][:1]) for n, result in enumerate(copies)]) >= 0.9
        index(model, save(picture(7), gallery / "new.png"), out)
        assert "stale_threshold" not in fresh[0] and opened.search(picture(1), verify=False)[0]["stale_threshold"]


def test_duplicate_groups(finished, built, gallery):
    for name, scene in (("a", 101), ("b", 101), ("c", 107)):
        save(picture(scene), gallery / f"{name}.bmp")
    index(finished / "teacher", gallery, built)
    groups = map(json.loads, cli("duplicates", built, "--threshold", 0.9999, "--json").stdout.splitlines())
    assert [list(map(os.path.basename, group)) for group in groups] == [
        ["101.png", "a.bmp", "b.bmp"],
        ["107.png", "c.bmp"],
    ]


@pytest.mark.parametrize("factory", ["auto", "IVF64,Flat"])
def test_a_batch_of_queries_gets_each_ones_own_answer(finished_copies, tmp_path, monkeypatch, factory):
    monkeypatch.setattr("distillkit.evaluation.ranking.VECTORS_AT_ONCE", 100)
    vectors = np.random.default_rng(0).normal(size=(230, 16)).astype(np.float32)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    np.savez(tmp_path / "own.npz", embeddings=vectors[:200], paths=np.arange(200).astype(str))
    index(finished_copies / "student", tmp_path / "own.npz", tmp_path / "index", factory)
    with Index(tmp_path / "index") as opened:
        together = opened.search_embeddings(vectors[200:], 200)
        alone = [opened.search_embeddings(vector[None], 200)[0] for vector in vectors[200:]]
    # Inverted lists reach only a part of the gallery, and a different number for each query.
    assert (len(set(map(len, together))) > 1) == (factory != "auto")
    for vector, matches, expected in zip(vectors[200:], together, alone):
        rows, scores = [int(match["path"]) for match in matches], np.array([match["score"] for match in matches])
        assert len(set(rows)) == len(rows) and (np.diff(scores) <= 0).all()
        assert np.ptp(scores - vectors[rows] @ vector) < 1e-5
        assert scores == pytest.approx([match["score"] for match in expected], abs=1e-5)


def test_importing_again_replaces_only_changed_rows(finished, tmp_path):
    vectors = np.eye(16, dtype=np.float32)
    for expected in ({"added": 16, "unverified": 16}, {"changed": 2, "unverified": 2}):
        np.savez(tmp_path / "own.npz", embeddings=vectors, paths=np.arange(16).astype(str))
        assert changes(index(finished / "teacher", tmp_path / "own.npz", tmp_path / "index")) == expected
        vectors[[3, 9]] = vectors[[9, 3]]
    with Index(tmp_path / "index") as opened:
        assert opened.search_embeddings(np.eye(16)[[3]], 1)[0][0]["path"] == "9"
