"""An index through moves, failures and damage."""

import json
import os
import shutil
import signal
import sqlite3

import numpy as np
import pytest
from helpers import cli, encoder, flat_folder, picture, save, snapshot, zero_a_block

from distillkit import DistillkitError, Index, embed, export, index
from distillkit.data import listing
from distillkit.models.base import Model
from distillkit.models.saved import save_encoder
from distillkit.search import layout
from distillkit.search.store import Store


@pytest.fixture
def gallery(tmp_path):
    return flat_folder(tmp_path / "gallery", 20)


@pytest.fixture
def update(finished, gallery, tmp_path, monkeypatch):
    """Indexes the gallery. The function updates that index, and says what changed and how many images it embedded."""
    index(finished / "teacher", gallery, tmp_path / "index")
    embedded, original = [], Model.embed_readable
    monkeypatch.setattr(Model, "embed_readable", lambda *given: embedded.extend(given[1]) or original(*given))

    def update(images, **options):
        embedded.clear()
        result = index(finished / "teacher", images, tmp_path / "index", **options) | {"embedded": len(embedded)}
        return {name: count for name, count in result.items() if count}

    return update


def best(folder, scene):
    with Index(folder) as opened:
        return opened.search(picture(scene), 1)[0]["matches"][0]["path"]


@pytest.mark.parametrize("move", [os.rename, lambda old, new: (shutil.copytree(old, new), shutil.rmtree(old))])
def test_a_moved_folder_keeps_its_entries_and_its_threshold(update, gallery, tmp_path, move):
    opened = Index(tmp_path / "index")
    opened.calibrate(flat_folder(tmp_path / "strangers", 9, 500), 0.1)
    move(gallery, renamed := tmp_path / "renamed")
    (renamed / "107.png").unlink()
    assert update(renamed) == {"entries": 19, "moved": 19, "dropped": 1}
    assert best(tmp_path / "index", 104) == str(renamed / "104.png")
    assert opened.duplicates(0.99999) == [] and not opened.threshold()["stale"]


def test_files_that_move_within_a_folder_or_change_places(update, gallery, tmp_path):
    (gallery / "sorted").mkdir()
    for scene in range(100, 110):
        (gallery / f"{scene}.png").rename(gallery / "sorted" / f"{scene}.png")
    for old, new in (("110", "x"), ("111", "110"), ("x", "111"), ("112", "113")):
        (gallery / f"{old}.png").replace(gallery / f"{new}.png")
    assert update(gallery) == {"entries": 19, "moved": 13, "dropped": 1}
    assert [os.path.basename(best(tmp_path / "index", scene)) for scene in (110, 111, 112)] == [
        "111.png",
        "110.png",
        "113.png",
    ]


def test_a_file_with_several_names_is_one_entry_and_a_copy_is_another(update, gallery, tmp_path):
    (gallery / "0-link.png").symlink_to(gallery / "100.png"), os.link(gallery / "101.png", gallery / "0-hard.png")
    (tmp_path / "shortcut").symlink_to(gallery)
    assert update(gallery) == update(tmp_path / "shortcut") == {"entries": 20}
    save(picture(300), tmp_path / "new.png").replace(gallery / "102.png")
    assert update(tmp_path / "shortcut") == {"entries": 20, "changed": 1, "embedded": 1}
    assert best(tmp_path / "index", 300) == str(gallery / "102.png")
    shutil.copy(gallery / "103.png", gallery / "copy.png")
    assert update(gallery)["entries"] == 21


def test_an_entry_under_a_link_takes_its_real_name(finished, gallery, tmp_path):
    (tmp_path / "shortcut").symlink_to(gallery)
    index(finished / "teacher", tmp_path / "shortcut", tmp_path / "index")
    assert index(finished / "teacher", gallery, tmp_path / "index")["entries"] == 20
    assert best(tmp_path / "index", 104) == str(gallery / "104.png")


def test_imported_rows_follow_their_files(finished, update, gallery, tmp_path):
    embed(finished / "teacher", gallery, tmp_path / "own.npz")
    update(tmp_path / "own.npz", overwrite=True)
    assert update(gallery.rename(tmp_path / "renamed")) == {"entries": 20, "moved": 20}


def test_the_entries_of_an_unmounted_disk_stay_although_they_have_copies(update, gallery, tmp_path):
    update(backup := shutil.copytree(gallery, tmp_path / "backup"))
    gallery.rename(tmp_path / "unmounted")
    assert update(backup) == {"entries": 40}


def test_an_unreadable_folder_is_reported_and_keeps_its_entries(update, gallery, monkeypatch):
    update(flat_folder(gallery / "private", 5, 300))
    original, warnings = os.stat, []

    def stat(path, **options):  # as for any user but root
        if "private/" in str(path):
            raise PermissionError(13, "Permission denied")
        return original(path, **options)

    monkeypatch.setattr(os, "stat", stat)
    monkeypatch.setattr(listing.log, "warning", lambda *given: warnings.append(given))
    assert update(gallery, prune=True) == {"entries": 25}
    assert warnings == [("left out the folder %s: %s", str(gallery / "private"), "Permission denied")]


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_strangers_index_json_is_not_ours(finished, gallery, tmp_path, overwrite):
    (out := tmp_path / "site").mkdir()
    (out / "index.json").write_text('{"format": 1}'), (out / "model.onnx").write_text("mine")
    before = snapshot(out)
    with pytest.raises(DistillkitError, match="did not write"):
        index(finished / "teacher", gallery, out, overwrite=overwrite)
    assert snapshot(out) == before and "not written by distillkit" in cli("search", out, gallery).stderr


def test_files_that_are_named_like_an_indexs_own_stay(finished, gallery, tmp_path):
    out = tmp_path / "index"
    (out / "model").mkdir(parents=True)
    names = "model/model.json", "model.onnx", "entries.sqlite", "entries.sqlite.bak", f"neighbours-{'0' * 12}.faiss"
    for name in names:
        (out / name).write_text("mine")
    for role in ("teacher", "student", "teacher"):
        index(finished / role, gallery, out, overwrite=True)
    assert all((out / name).read_text() == "mine" for name in names) and best(out, 104).endswith("104.png")
    assert len(list(out.glob("model*"))) == len(list(out.glob("entries*"))) == 3


@pytest.mark.parametrize("failure", ["unreadable images", "full disk", "too few for the factory"])
def test_a_failed_overwrite_leaves_the_old_index(finished, update, gallery, tmp_path, monkeypatch, failure):
    out, images = tmp_path / "index", gallery
    before = {path: data for path, data in snapshot(out).items() if not path.name.startswith(".")}
    if failure == "unreadable images":
        (images := tmp_path / "bad.jpg").write_bytes(b"junk")
    if failure == "full disk":
        monkeypatch.setattr(Store, "set", lambda *_: (_ for _ in ()).throw(sqlite3.OperationalError("disk is full")))
    with pytest.raises(DistillkitError):
        index(finished / "student", images, out, "IVF64,Flat" if "factory" in failure else None, overwrite=True)
    assert {path: data for path, data in snapshot(out).items() if not path.name.startswith(".")} == before
    assert best(out, 104).endswith("104.png")


def test_an_interruption_just_after_the_switch_keeps_the_new_entries(update, gallery, monkeypatch):
    publish = layout.publish
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(
            layout, "publish", lambda *given: (publish(*given), signal.default_int_handler(signal.SIGINT, None))
        )
        update(gallery, overwrite=True)
    assert update(gallery) == {"entries": 20}


def test_an_open_index_follows_its_replacement(finished, update, tmp_path):
    out, other = tmp_path / "index", flat_folder(tmp_path / "other", 3, 300)
    own, with_student = Index(out), Index(out, finished / "student")
    assert len(own) == 20 and own.search(picture(1))
    index(out / "model", other, out, overwrite=True)
    assert len(own) == len(with_student.search(picture(1))[0]["matches"]) == 3 and (out / "model").is_dir()
    save_encoder(encoder(dim=16), tmp_path / "stranger")
    shutil.rmtree(out)
    index(tmp_path / "stranger", other / "301.png", out)
    assert own.search(picture(301))[0]["matches"] == [{"path": str(other / "301.png"), "score": pytest.approx(1)}]
    with pytest.raises(DistillkitError, match="would mean nothing"):
        with_student.search(picture(1))
    with pytest.raises(DistillkitError, match="another space"):
        own.search_embeddings(np.eye(16)[:1])


@pytest.mark.parametrize("part", ["*.faiss", "model/model.safetensors", "model/model.json", "index.json"])
def test_damage_is_noticed_and_repaired_without_embedding(update, gallery, tmp_path, part):
    zero_a_block(next((tmp_path / "index").glob(part)))
    with pytest.raises(DistillkitError, match="damaged"):
        best(tmp_path / "index", 104)
    assert update(gallery) == {"entries": 20} and best(tmp_path / "index", 104).endswith("104.png")


def test_a_damaged_vector_is_noticed(update, gallery, tmp_path):
    database = tmp_path / "index/entries.sqlite"
    with Index(tmp_path / "index") as opened:
        vector = opened._reader.store.vectors([5]).tobytes()
    database.write_bytes(database.read_bytes().replace(vector, vector[:32] + bytes(32)))
    with pytest.raises(DistillkitError, match=r"entries\.sqlite is damaged.*--overwrite"):
        Index(tmp_path / "index").search(picture(104), 20)
    assert update(gallery) == {"entries": 20, "changed": 1, "embedded": 1}
    assert best(tmp_path / "index", 104).endswith("104.png")


def test_a_lost_description_loses_no_entry(finished, update, gallery, tmp_path):
    update(flat_folder(tmp_path / "other", 3, 300))
    (tmp_path / "index/index.json").unlink()
    with pytest.raises(DistillkitError, match="--overwrite"):
        index(finished / "student", gallery, tmp_path / "index")
    assert update(gallery) == {"entries": 23}


def test_a_renamed_folder_that_lost_many_files_needs_prune(update, gallery, tmp_path):
    renamed = gallery.rename(tmp_path / "renamed")
    for scene in (100, 101, 102):
        (renamed / f"{scene}.png").unlink(), save(picture(scene + 200), renamed / f"{scene + 10}.png")
    with pytest.raises(DistillkitError, match=r"3 of the 20 .*--prune"):
        update(renamed)
    assert update(renamed, prune=True) == {"entries": 17, "moved": 14, "added": 3, "embedded": 3, "dropped": 6}
    shutil.rmtree(renamed)
    with pytest.raises(DistillkitError, match="does not exist"):
        update(tmp_path / "misspelt", prune=True)
    assert update(renamed, prune=True) == {"dropped": 17}


def test_a_damaged_export_is_noticed(finished, gallery, tmp_path):
    export(finished / "student", path := tmp_path / "a.onnx")
    zero_a_block(path)
    assert "checksum" in cli("embed", path, gallery, "--out", tmp_path / "a.npz").stderr


def test_a_result_states_a_mismatch_of_size_and_a_missing_threshold(finished, update, gallery, tmp_path):
    out, query = tmp_path / "index", gallery / "104.png"

    def stated(model, folder=out):
        result = json.loads(cli("search", folder, query, "--model", finished / model, "--json").stdout)
        return {key: value for key, value in result.items() if key not in ("query", "status", "matches")}

    assert stated("teacher") == {"no_threshold": "not_calibrated"}
    Index(out).calibrate(flat_folder(tmp_path / "strangers", 9, 500), 0.1)
    assert stated("teacher") == {} and stated("student") == {"no_threshold": "other_query_model"}
    assert stated("untrained")["size_mismatch"] == {"query": 32, "index": 48}
    assert "32 px and the index was made at 48" in cli("search", out, query, "--model", finished / "untrained").stdout
    index(finished / "student", gallery, tmp_path / "small")
    assert "size_mismatch" not in stated("teacher", tmp_path / "small")
