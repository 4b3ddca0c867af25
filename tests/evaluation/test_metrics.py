import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from pytorch_metric_learning.utils.accuracy_calculator import AccuracyCalculator

from distillkit import DistillkitError, copy_metrics, retrieval_metrics
from distillkit.evaluation import retrieval
from distillkit.evaluation.neighbours import nearest
from distillkit.evaluation.ranking import ArrayGallery, rank, rank_others
from distillkit.evaluation.significance import paired_difference, winner


def brute_force(queries, labels, gallery, gallery_labels, same_images):
    rows = []
    for i, (query, label) in enumerate(zip(queries, labels)):
        pairs = [
            (np.square(query - g).sum(), label == other)
            for j, (g, other) in enumerate(zip(gallery, gallery_labels))
            if not (same_images and i == j)
        ]
        ranks = [rank for rank, (_, hit) in enumerate(sorted(pairs), 1) if hit]
        if ranks:
            at = [n / rank for n, rank in enumerate(ranks, 1)]
            before = [n / (rank - 1) if rank > 1 else 1 for n, rank in enumerate(ranks)]
            within = sum(p for p, rank in zip(at, ranks) if rank <= len(ranks)) / len(ranks)
            rows.append([np.mean(at), np.mean([*at, *before]), within, ranks[0] == 1, ranks[0] <= 4])
    if not rows:
        return None
    names = "map", "map_trapezoid", "map_at_r", "recall_at_1", "recall_at_4"
    return dict(zip(names, np.mean(rows, 0))) | {"queries_without_positive": len(queries) - len(rows)}


@given(st.integers(0, 10**6), st.integers(2, 30), st.integers(1, 12), st.booleans())
def test_against_a_brute_force_ranking_with_ties_and_lone_images(seed, count, classes, same_images):
    rng = np.random.default_rng(seed)
    queries, gallery = (rng.integers(-1, 2, (rows, 3)) for rows in (count, count if same_images else 17))
    labels = rng.integers(0, classes, count)
    gallery_labels = labels if same_images else rng.integers(0, classes, 17)
    expected = brute_force(queries, labels, gallery, gallery_labels, same_images)
    assume(expected)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(retrieval, "BLOCK_SCORES", 100)
        found = retrieval_metrics(queries, labels, gallery, gallery_labels, same_images)
    assert {name: found[name] for name in expected} == pytest.approx(expected)


def test_against_pytorch_metric_learning():
    torch.manual_seed(0)
    labels = torch.cat([torch.randint(0, 20, (300,)), torch.tensor([50, 51])])
    embeddings = torch.nn.functional.normalize(torch.randn(52, 16)[labels] + torch.randn(302, 16))
    names = {
        "map": "mean_average_precision",
        "map_at_r": "mean_average_precision_at_r",
        "recall_at_1": "precision_at_1",
        "r_precision": "r_precision",
    }
    expected = AccuracyCalculator(tuple(names.values()), device=torch.device("cpu")).get_accuracy(embeddings, labels)
    found = retrieval_metrics(embeddings, [f"class {label}" for label in labels])
    assert {theirs: found[ours] for ours, theirs in names.items()} == pytest.approx(expected, abs=1e-5)
    assert (found["queries"], found["queries_without_positive"]) == (300, 2)


def test_a_collapsed_model_does_not_score_by_the_order_of_its_files():
    assert retrieval_metrics(np.ones((6, 2)), [0, 0, 1, 1, 2, 2])["map"] == pytest.approx(1 / 5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np.eye(3), [0, 0]), "one label"),
        ((np.eye(3), [0, 1, 2]), "no query has"),
        ((np.full((2, 2), np.nan), [0, 0]), "non-finite"),
        ((np.eye(2), [0, 0], np.eye(3), [0, 0, 0]), "dimension 2 and the gallery 3"),
    ],
)
def test_bad_arrays(arguments, message):
    with pytest.raises(DistillkitError, match=message):
        retrieval_metrics(*arguments)


def test_micro_ap_by_hand():
    # Pooled: .9 true, .8 false (no source), .7 false, .7 true (loses the tie), then false. Source 5 is never retrieved.
    scores, matches = [[0.9, 0.1], [0.8, 0.2], [0.7, 0.3], [0.7, 0.4]], [[0, 1], [0, 1], [2, 0], [1, 0]]
    assert copy_metrics(scores, matches, [0, -1, 2, 5]) == pytest.approx(
        {"top1": 2 / 3, "micro_ap": (1 + 2 / 4) / 3, "recall_at_p90": 1 / 3}
    )
    collage = copy_metrics([[0.9, 0.8, 0.7], [0.6, 0.1, 0]], [[1, 2, 3], [1, 2, 3]], [[1, 3, 4], -1])
    assert collage == pytest.approx({"top1": 1, "micro_ap": (1 + 2 / 3) / 3, "recall_at_p90": 1 / 3})
    assert copy_metrics([[0.5, 0.5]], [[0, 1]], [0]) == {"top1": 0, "micro_ap": 0.5, "recall_at_p90": 0}


def test_recall_at_p90_looks_past_an_early_mistake():
    scores = np.linspace(1, 0, 11)[:, None]
    assert copy_metrics(scores, np.zeros((11, 1)), [0, -1, *[0] * 9])["recall_at_p90"] == 1


def test_a_query_is_never_its_own_neighbour_even_among_twins():
    vectors = np.array([[0.0], [0], [0], [0], [5]])
    found = rank_others(vectors, ArrayGallery(vectors, unit=False), 2)
    assert found.shape == (5, 2) and not (found == np.arange(5)[:, None]).any()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_faiss_on_the_gpu_finds_the_cpus_neighbours(monkeypatch):
    vectors = np.random.default_rng(0).normal(size=(500, 16))
    expected = nearest(vectors, vectors, 5)
    torch.cuda.init()
    monkeypatch.setattr("distillkit.evaluation.neighbours.GPU_WORTHWHILE_PAIRS", 0)
    assert (nearest(vectors, vectors, 5) == expected).mean() > 0.99


def test_score_normalisation_leaves_out_the_querys_own_source():
    rng = np.random.default_rng(0)
    vectors = rng.normal(size=(41, 32)).astype(np.float32)
    vectors[0] = vectors[1] + vectors[0]
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    query, source, strangers = vectors[:1], vectors[1:2], vectors[2:]
    expected = (query @ source.T).item() - np.sort(strangers @ query[0])[-3:].mean()
    for background in (strangers, vectors[1:]):
        assert rank(query, ArrayGallery(source), 1, background).scores.item() == pytest.approx(expected, abs=1e-6)


def test_a_look_alike_in_the_background_does_not_overtake_the_source():
    query, source, look_alike, *strangers = np.array([[1, 0, 0], [0.9, 0.436, 0], [0.85, 0, 0.527], *[[0, -1, 0]] * 3])
    places = rank(query[None], ArrayGallery(np.stack([source, look_alike])), 2, np.stack([look_alike, *strangers])).ids
    assert places.tolist() == [[0, 1]]


def test_no_winner_inside_the_noise():
    base, noisy, better = ({0: a, 1: b, 2: c} for a, b, c in ((0.5, 0.6, 0.7), (0.51, 0.62, 0.73), (0.7, 0.81, 0.92)))
    assert paired_difference(noisy, base) == pytest.approx({"mean": 0.02, "low": -0.00484, "high": 0.04484}, abs=1e-5)
    assert winner({"base": base, "noisy": noisy}) is None
    assert winner({"base": base, "noisy": noisy, "better": better}) == "better"
    assert winner({"base": {0: 0.1}, "better": {0: 0.9}}) is None
