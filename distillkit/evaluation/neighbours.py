"""Nearest neighbours with faiss, and the score that a pair of images gets."""

import os
import sys
from functools import cache, partial
from typing import Any

import numpy as np

GPU_WORTHWHILE_PAIRS = 10**8
GPU_MAX_K = 2048
BACKGROUND_NEIGHBOURS = 3
BACKGROUND_CANDIDATES = 12
SAME_IMAGE_COSINE = 0.95
ROWS_AT_ONCE = 1024
SCORES_AT_ONCE = 2**25


def import_faiss() -> Any:
    """Late, because where torch is used too, it must load first.

    On macOS, faiss's and torch's wheels each bring an OpenMP runtime. The second one to start aborts the process
    unless it is allowed, and then crashes if it runs threads. faiss is left its threads only where there is no torch.
    """
    if sys.platform == "darwin":
        os.environ.setdefault("KMP_DUPLICATE_LIB_OK", "TRUE")
    import faiss

    if _openmp_clashes():
        faiss.omp_set_num_threads(1)  # it holds for the calling thread only, so it is set for each use
    return faiss


def _openmp_clashes() -> bool:
    return sys.platform == "darwin" and "torch" in sys.modules


@cache
def _gpu() -> Any:
    resources = import_faiss().StandardGpuResources()
    resources.setTempMemory(256 * 2**20)  # it would take 1.5 GiB from training
    return resources


def nearest(queries: np.ndarray, gallery: np.ndarray, k: int, leave_out_own: bool = False) -> np.ndarray:
    """Each query's k nearest gallery rows by Euclidean distance, the nearest first."""
    k = min(k + leave_out_own, len(gallery))
    places = (_nearest_in_torch if _openmp_clashes() else _nearest_in_faiss)(queries, gallery, k)
    if leave_out_own:
        own_last = np.argsort(places == np.arange(len(places))[:, None], axis=1, kind="stable")
        places = np.take_along_axis(places, own_last[:, :-1], 1)
    return places


def _nearest_in_faiss(queries: np.ndarray, gallery: np.ndarray, k: int) -> np.ndarray:
    faiss = import_faiss()
    torch = sys.modules.get("torch")  # faiss takes the GPU that this process already works on, and no other
    worthwhile = len(queries) * len(gallery) > GPU_WORTHWHILE_PAIRS and k <= GPU_MAX_K
    if worthwhile and torch and torch.cuda.is_initialized() and faiss.get_num_gpus():
        device = torch.cuda.current_device()
        return faiss.knn_gpu(_gpu(), queries, gallery, k, device=device, vectorsMemoryLimit=2**30)[1]
    return faiss.knn(queries, gallery, k)[1]


def _nearest_in_torch(queries: np.ndarray, gallery: np.ndarray, k: int) -> np.ndarray:
    """So that a run never loads faiss where that is unsafe."""
    import torch

    rows = torch.tensor(gallery, dtype=torch.float32)
    parts = torch.tensor(queries, dtype=torch.float32).split(max(1, SCORES_AT_ONCE // len(gallery)))
    return torch.cat([torch.cdist(part, rows).topk(k, largest=False).indices for part in parts]).numpy()


def cosines(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Row by row."""
    dot = partial(np.einsum, "...d,...d->...")
    return dot(first, second) / np.sqrt(dot(first, first) * dot(second, second)).clip(min=1e-24)


def pair_scores(queries: np.ndarray, matches: np.ndarray, unit: bool, background: np.ndarray | None) -> np.ndarray:
    """For (n, dim) and (n, k, dim): the cosine of unit vectors, otherwise minus the distance.

    With a background, a query's scores are less what it scores on unrelated images, so that one threshold
    fits all queries. People index their training images, so the query and its best match never count as unrelated.
    """

    def similarity(others: np.ndarray) -> np.ndarray:
        return np.einsum("nd,nkd->nk", queries, others) if unit else -np.linalg.norm(others - queries[:, None], axis=2)

    scores = similarity(matches)
    if background is None or not scores.size:
        return scores
    near = background[nearest(queries, background, BACKGROUND_CANDIDATES)]
    best = matches[np.arange(len(queries)), scores.argmax(1)]
    unrelated = np.maximum(cosines(queries[:, None], near), cosines(best[:, None], near)) < SAME_IMAGE_COSINE
    counted = unrelated & (unrelated.cumsum(1) <= BACKGROUND_NEIGHBOURS)
    return scores - ((counted * similarity(near)).sum(1) / np.maximum(counted.sum(1), 1))[:, None]


def best_matches(
    queries: np.ndarray, gallery: np.ndarray, k: int, unit: bool, background: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """Scores and gallery rows, (queries, k), the best first."""
    places = nearest(queries, gallery, k)
    parts = [slice(start, start + ROWS_AT_ONCE) for start in range(0, len(queries), ROWS_AT_ONCE)]
    scores = np.concatenate([pair_scores(queries[part], gallery[places[part]], unit, background) for part in parts])
    order = np.argsort(-scores, axis=1, kind="stable")
    return np.take_along_axis(scores, order, 1), np.take_along_axis(places, order, 1)
