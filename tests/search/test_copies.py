"""Verified search and duplicates, through an index. The network's weights are random; verification does the work."""

import hashlib
import json
import shutil
import sqlite3
import threading
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from helpers import cli, encoder, flat_folder, photo, python, save, snapshot
from PIL import Image, ImageOps
from scenes import as_jpeg, collage, letter, pasted, screenshot, two_shots, write

from distillkit import Index, export, index
from distillkit.models.saved import save_encoder
from distillkit.search import duplicates

NAMES = "astronaut", "camera", "chelsea", "coffee", "coins", "ihc", "rocket"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder, network = tmp_path_factory.mktemp("models"), encoder()
    network.spec = network.spec.seeing_whole_images()
    for name, detects in (("other", False), ("detector", True)):
        network.describe(detects_copies=detects)
        save_encoder(network, folder / name)
    export(folder / "detector", folder / "detector.onnx")
    return folder


@pytest.fixture
def gallery(tmp_path, models):
    for name in NAMES:
        save(photo(name), tmp_path / f"photos/{name}.jpg")
    index(models / "detector.onnx", tmp_path / "photos", tmp_path / "index")
    with Index(tmp_path / "index") as opened:
        yield opened


def names(result):
    return sorted(Path(match["path"]).stem for match in result["matches"])


def sql(folder, statement):
    with closing(sqlite3.connect(folder / "index/entries.sqlite")) as database, database:
        return database.execute(statement).fetchall()


def test_a_match_says_where_it_lies_and_a_stranger_gets_its_nearest(gallery):
    found, stranger, broken = gallery.search([screenshot(photo("coffee")), photo("retina"), Image.new("RGB", (0, 0))])
    assert found["status"] == "match" and names(found) == ["coffee"] and found["matches"][0]["verified"]
    np.testing.assert_allclose(
        found["matches"][0]["region"], [[0.1, 0.2], [0.9, 0.2], [0.9, 0.5], [0.1, 0.5]], atol=0.01
    )
    assert (stranger["status"], stranger["matches"], broken["status"]) == ("no_source", [], "unreadable")
    assert stranger["nearest"]["path"] == gallery.search(photo("retina"), verify=False)[0]["matches"][0]["path"]
    assert json.loads(json.dumps([found, stranger])) == [found, stranger]


def test_a_collage_gives_all_its_sources_unless_k_is_given(gallery):
    query = collage(*NAMES[:6])
    assert names(gallery.search(query)[0]) == list(NAMES[:6])
    assert len(gallery.search(query, k=2)[0]["matches"]) == 2


def test_an_inset_and_its_backdrop_are_both_sources(gallery):
    query = pasted(photo("chelsea"), photo("ihc"), (40, 300, 250, 440))
    assert names(gallery.search(query)[0]) == ["chelsea", "ihc"]


def test_identical_files_always_match(gallery, models, tmp_path):
    for name in ("dot", "dot2"):
        dot = save(Image.new("RGB", (1, 1), "white"), tmp_path / f"photos/{name}.png")
    index(models / "detector.onnx", tmp_path / "photos", tmp_path / "index")
    content = dot.read_bytes()
    shutil.rmtree(tmp_path / "photos")
    [result] = gallery.search(content)
    assert names(result) == ["dot", "dot2"] and {match["score"] for match in result["matches"]} == {1}


@pytest.mark.parametrize("change", [Path.unlink, lambda path: photo("brick").save(path)])
def test_a_missing_or_changed_original_is_unverified(gallery, tmp_path, change):
    change(original := tmp_path / "photos/coffee.jpg")
    alone, among = gallery.search([as_jpeg(photo("coffee")), collage("coins", "coffee", "ihc")])
    assert (alone["status"], alone["matches"], alone["nearest"]["path"]) == ("unverified", [], str(original))
    assert names(among) == ["coins", "ihc"] and among["unverified"] == [str(original)]
    shown = cli("search", tmp_path / "index", save(photo("coffee"), tmp_path / "q.png"), "--html", tmp_path / "a.html")
    assert "unverified: cannot read" in shown.output and "Could not be checked" in (tmp_path / "a.html").read_text()


def test_other_models_verify_only_when_asked_and_calibration_is_for_the_embeddings(gallery, models, tmp_path):
    index(models / "other", tmp_path / "photos", tmp_path / "other")
    other, query = Index(tmp_path / "other"), screenshot(photo("coffee"))
    for result in (other.search(query)[0], gallery.search(query, verify=False)[0]):
        assert len(result["matches"]) == 5 and result["matches"][0].keys() == {"path", "score"}
        assert result["no_threshold"] == "not_calibrated"
    assert names(other.search(query, verify=True)[0]) == ["coffee"]
    gallery.calibrate(strangers := flat_folder(tmp_path / "strangers", 9), 0.1)
    assert {result["status"] for result in gallery.search(strangers, verify=False)} == {"no_source"}
    assert names(gallery.search(query)[0]) == ["coffee"]


@pytest.mark.parametrize("statement", ["DROP TABLE features", "UPDATE features SET features = x'00'"])
def test_an_index_without_usable_features_answers_alike(gallery, tmp_path, statement):
    expected = names(gallery.search(query := collage("coins", "coffee", "ihc"))[0])
    sql(tmp_path, statement)
    assert names(Index(tmp_path / "index").search(query)[0]) == expected == ["coffee", "coins", "ihc"]


def test_an_update_adds_missing_features_and_drops_unused_ones(gallery, models, tmp_path):
    sql(tmp_path, "DROP TABLE features")
    index(models / "detector.onnx", tmp_path / "photos", tmp_path / "index")
    (tmp_path / "photos/coffee.jpg").unlink()
    index(models / "detector.onnx", tmp_path / "photos", tmp_path / "index", prune=True)
    assert sql(tmp_path, "SELECT count(*) FROM features") == [(len(NAMES) - 1,)]


def test_the_evidence_is_whole_and_names_stay_text_and_torch_is_not_needed(gallery, tmp_path):
    query = save(write(screenshot(photo("coffee")), (60, 200), "NEW", 50), tmp_path / "<b>&{{1}}.png")
    page = tmp_path / "evidence.html"
    result = python("-X", "importtime", "-m", "distillkit", "search", tmp_path / "index", query, "--html", page)
    assert "x 10-90%, y 20-50%" in result.stdout and " torch\n" not in result.stderr
    text, source = page.read_text(), tmp_path / "photos/coffee.jpg"
    assert "<b>" not in text and "&lt;b&gt;&amp;{{1}}.png" in text and str(source) in text
    assert all(hashlib.sha256(path.read_bytes()).hexdigest() in text for path in (query, source))
    assert gallery.model_digest in text and "UTC" in text and text.count("<img") == 5


def groups_of(images, models, folder, **options):
    for name, image in images.items():
        save(image, folder / f"photos/{name}.png")
    index(models / "detector.onnx", folder / "photos", folder / "index")
    groups = Index(folder / "index").duplicate_groups(**options)
    return {Path(group["keep"]).stem: sorted(Path(file["path"]).stem for file in group["files"]) for group in groups}


def test_duplicates_are_proven_and_the_whole_picture_is_kept(models, tmp_path):
    coffee, (first, second) = photo("coffee"), two_shots("astronaut")
    images = {
        "coffee": coffee,
        "small": as_jpeg(ImageOps.scale(coffee, 0.5)),
        "enlarged crop": ImageOps.scale(coffee.crop((60, 0, 600, 340)), 1.5),
        "framed": ImageOps.expand(coffee, 12, "white"),
        **{"shot1": first, "shot2": second, "letter1": letter(1), "letter2": letter(2)},
        **{"post1": screenshot(photo("brick")), "post2": screenshot(photo("retina"))},
    }
    assert groups_of(images, models, tmp_path) == {"coffee": ["coffee", "enlarged crop", "framed", "small"]}
    before = snapshot(tmp_path / "photos")
    result = cli("duplicates", tmp_path / "index", "--json", "--html", tmp_path / "groups.html")
    assert [Path(path).stem for path in json.loads(result.stdout)] == ["coffee", "enlarged crop", "framed", "small"]
    assert (tmp_path / "groups.html").read_text().count("Keep this one") == 1 and snapshot(
        tmp_path / "photos"
    ) == before


def test_forms_that_differ_in_one_number_are_not_duplicates(models, tmp_path):
    forms = {amount: write(letter(1, 20), (400, 760), f"Total {amount}", 20) for amount in ("1480.25", "9736.10")}
    again = {"again": as_jpeg(ImageOps.scale(forms["1480.25"], 0.8))}
    assert groups_of(forms | again, models, tmp_path) == {"1480.25": ["1480.25", "again"]}


@pytest.mark.parametrize("name", ["a", "b", "c"])
@pytest.mark.parametrize("change", [Path.unlink, lambda path: photo("retina").save(path)])
def test_a_twin_that_is_gone_or_overwritten_is_left_out_and_hides_nothing(models, tmp_path, name, change):
    images = dict.fromkeys("abc", photo("coins")) | {"d": as_jpeg(photo("coins"))}
    assert list(groups_of(images, models, tmp_path).values()) == [list("abcd")]
    change(path := tmp_path / f"photos/{name}.png")
    opened, others = Index(tmp_path / "index"), [other for other in "abcd" if other != name]
    assert [[Path(path).stem for path in group] for group in opened.duplicates()] == [others]
    assert names(opened.search(ImageOps.mirror(photo("coins")))[0]) == (others if path.exists() else list("abcd"))


def test_reposts_do_not_hide_the_source(gallery, models, tmp_path):
    crop = photo("coins").crop((0, 0, 250, 200))
    for number in range(70):
        save(crop, tmp_path / f"photos/repost{number}.png")
    index(models / "detector.onnx", tmp_path / "photos", tmp_path / "index")
    found = names(gallery.search(as_jpeg(crop))[0])
    assert len(found) == 71 and found[0] == "coins"


def test_a_collage_does_not_join_its_sources(models, tmp_path):
    images = {name: photo(name) for name in ("ihc", "camera", "astronaut")}
    assert groups_of(images | {"collage": collage(*images)}, models, tmp_path) == {}


@pytest.mark.parametrize("options", [{}, {"threshold": 0.9}])
@pytest.mark.parametrize("identical", [True, False])
def test_many_copies_do_not_split_a_group(models, tmp_path, options, identical):
    small = photo("coffee").resize((150, 100))
    versions = small, ImageOps.grayscale(small).convert("RGB")
    images = {
        f"{kind}-{number}": version if identical else as_jpeg(version, 70 + number)
        for kind, version in enumerate(versions)
        for number in range(20)
    }
    assert list(groups_of(images, models, tmp_path, **options).values()) == [sorted(images)]


def test_searches_and_updates_go_on_during_duplicates(gallery, models, tmp_path, monkeypatch):
    done, link_between, once = [], duplicates.link_between, threading.Lock()

    def meanwhile():
        index(models / "detector.onnx", save(photo("brick"), tmp_path / "new.png"), tmp_path / "index")
        done.append(names(gallery.search(tmp_path / "new.png")[0]))

    def interrupted(*arguments):
        if once.acquire(blocking=False):
            (thread := threading.Thread(target=meanwhile)).start()
            thread.join(60)
            assert done == [["new"]]
        return link_between(*arguments)

    monkeypatch.setattr(duplicates, "link_between", interrupted)
    assert gallery.duplicates() == [] and done
