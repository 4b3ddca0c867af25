"""Exact nearest neighbours, with faiss."""

import os
import sys
from functools import cache, partial
from typing import Any

import numpy as np

GPU_WORTHWHILE_PAIRS = 10**8
GPU_MAX_K = 2048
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


def nearest(queries: np.ndarray, gallery: np.ndarray, k: int) -> np.ndarray:
    """Each query's k nearest gallery rows by Euclidean distance, the nearest first."""
    find = _nearest_in_torch if _openmp_clashes() else _nearest_in_faiss
    return find(queries, gallery, min(k, len(gallery)))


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


def two_nearest_codes(queries: np.ndarray, gallery: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For rows of packed bits: the Hamming distances to the two nearest, and their rows."""
    if _openmp_clashes():
        return _two_nearest_in_numpy(queries, gallery)
    faiss = import_faiss()
    threads = faiss.omp_get_max_threads()
    faiss.omp_set_num_threads(1)  # for so little work, waking others takes longer; it holds for this thread only
    try:
        return faiss.knn_hamming(queries, gallery, 2)
    finally:
        faiss.omp_set_num_threads(threads)


def _two_nearest_in_numpy(queries: np.ndarray, gallery: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    distances = np.bitwise_count(queries.view(np.uint64)[:, None] ^ gallery.view(np.uint64)).sum(2)
    rows = np.argsort(distances, 1, kind="stable")[:, :2]
    return np.take_along_axis(distances, rows, 1), rows


def cosines(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Row by row."""
    dot = partial(np.einsum, "...d,...d->...")
    return dot(first, second) / np.sqrt(dot(first, first) * dot(second, second)).clip(min=1e-24)
