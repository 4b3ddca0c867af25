"""A copy run's setting `verified`, and the queries that it is scored on."""

from itertools import product

import numpy as np
import pytest
from helpers import ROOT, RUNTIME, TINY, photo, save, write_yaml
from PIL import Image
from scenes import collage, screenshot

from distillkit import compare, evaluate, load_model, run
from distillkit.recipe.schema import Data
from distillkit.tasks.query_layouts import LAYOUTS, fitted
from distillkit.tasks.splits import load_splits

INSTANT = {"student": TINY | {"size": 32, "whiten": 16}, "runtime": RUNTIME}


def test_an_untrained_detector_is_scored_as_search_answers(tmp_path):
    for name in ("astronaut", "coffee", "coins", "ihc", "rocket"):
        save(photo(name), tmp_path / f"data/references/{name}.png")
    save(collage("coins", "coffee", "ihc"), tmp_path / "data/queries/collage.png")
    save(screenshot(photo("astronaut")), tmp_path / "data/queries/post.png")
    save(photo("retina"), tmp_path / "data/queries/stranger.png")
    lines = "query,reference\ncollage.png,coins.png\npost.png,astronaut.png\nstranger.png,\ncollage.png,ihc.png\n"
    (tmp_path / "data/ground_truth.csv").write_text(lines + "collage.png,coffee.png\n")
    metrics = run("best/copies-instant", tmp_path / "run", INSTANT | {"data.root": tmp_path / "data"})
    verified = metrics["retrieval"]["verified"]
    assert [verified[key] for key in ("micro_ap", "sources_listed", "wrongly_matched")] == [1, 1, 0]
    assert metrics["retrieval"]["student"]["micro_ap"] < 1 and metrics["data"]["queries"] == 3
    assert metrics["phases"] == {} and load_model(tmp_path / "run/student").detects_copies
    (tmp_path / "data/ground_truth.csv").write_text(lines + "collage.png,rocket.png\n")
    verified = evaluate(tmp_path / "run")["retrieval"]["verified"]
    assert (verified["sources_listed"], verified["wrongly_matched"]) == (3 / 4, 1 / 3)


def test_only_copy_runs_make_detectors(finished, finished_copies):
    assert load_model(finished_copies / "student").detects_copies
    assert not load_model(finished / "student").detects_copies


@pytest.mark.parametrize("size", [(1, 1), (1, 5000), (5000, 4)])
def test_an_original_of_any_shape_can_be_laid_out(size):
    pair = [fitted(Image.new("RGB", size), (480, 480)), photo("coins")]
    for layout, pictures, seed in product(LAYOUTS.values(), (pair, pair[::-1]), range(3)):
        assert min(layout(np.random.default_rng(seed), pictures).size) > 0


def test_a_suite_compares_on_verified(copies_recipe, tmp_path):
    suite = write_yaml(
        tmp_path / "suite.yaml", {"base": str(copies_recipe), "variants": {"a": {}}, "setting": "verified"}
    )
    [row] = compare(suite, tmp_path / "out", seeds=1)["rows"]
    assert row["mean"] == row["retrieval"]["verified"]["micro_ap"] != row["retrieval"]["student"]["micro_ap"]


def test_generated_queries_have_every_layout_and_name_each_source(tmp_path):
    data = Data(layout="copies", root=ROOT / "distillkit/data/demo_photos", test_fraction=1.0, generated_queries=45)
    splits = load_splits(data)
    holdout = splits.task.with_queries(splits.test, data, tmp_path, None)
    edits = {edit for query in holdout.queries for edit in query.edits}
    assert len(holdout.queries) == 45 and edits > {"screenshot", "collage", "inset", "small_crop", "crop"}
    assert {label for query in holdout.queries for label in query.labels} == {item.label for item in holdout.gallery}
    assert all((len(query.labels) > 1) <= (query.edits == ("collage",)) for query in holdout.queries)
    assert {min(len(query.labels), 2) for query in holdout.queries} == {0, 1, 2}
