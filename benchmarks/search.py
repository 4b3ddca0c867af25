"""Building, searching and updating an index of clustered 512-d vectors."""

import shutil
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter

import numpy as np

import distillkit
from benchmarks.harness import Settings, isolated, save_resnet18, shell_seconds, timed
from benchmarks.metrics import clustered
from distillkit.data.listing import find_images
from distillkit.report.tables import Table

QUERIES = 300


def write_gallery(folder: Path, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns fresh queries, and their exact top 10."""
    import faiss

    gallery, queries = (clustered(rows, count // 100, 1.5, seed)[0] for seed, rows in enumerate((count, QUERIES)))
    np.savez(folder / "gallery.npz", embeddings=gallery, paths=np.arange(count).astype("U7"))
    return queries, faiss.knn(queries, gallery, 10)[1]


def export(folder: Path) -> None:
    save_resnet18(folder / "model")
    distillkit.export(folder / "model", folder / "model.onnx")


def index_seconds(folder: Path, images: object) -> float:
    return timed(distillkit.index, folder / "model.onnx", images, folder / "index")


def search(folder: Path, queries: np.ndarray, exact: np.ndarray) -> tuple[float, float, float]:
    """The seconds of one query alone, and of one among many; and the share of the exact top 10."""
    with distillkit.Index(folder / "index") as index:
        seconds = median(timed(index.search_embeddings, query[None], 10) for query in queries)
        started = perf_counter()
        found = index.search_embeddings(queries, 10)
        among_many = (perf_counter() - started) / len(queries)
    recall = np.mean([int(match["path"]) in row for matches, row in zip(found, exact) for match in matches])
    return seconds, among_many, recall


def measure(settings: Settings) -> Table:
    columns, photos = [], find_images(settings.photos)
    with TemporaryDirectory() as scratch:
        isolated(export, folder := Path(scratch))
        for count in (2_000, 50_000, 100_000, 1_000_000):
            queries, exact = isolated(write_gallery, folder, count)[0]
            build, build_peak = isolated(index_seconds, folder, folder / "gallery.npz")
            (query, among_many, recall), search_peak = isolated(search, folder, queries, exact)
            from_shell = median(shell_seconds("search", folder / "index", photos[0]) for _ in range(3))
            duplicates = count < 10**6 and shell_seconds("duplicates", folder / "index", "--threshold", 0.9)
            adding = shell_seconds("index", folder / "model.onnx", *photos[10:20], "--out", folder / "index")
            columns.append(
                {
                    "vectors": f"{count:,}",
                    "build, s": f"{build:.1f}",
                    "build, peak GB": build_peak,
                    "share of the exact top 10": f"{recall:.3f}",
                    "one query, ms": f"{1000 * query:.1f}",
                    f"a query among {QUERIES}, ms": f"{1000 * among_many:.2f}",
                    "searching, peak GB": search_peak,
                    "one image from the shell (ONNX), s": f"{from_shell:.2f}",
                    "duplicates from the shell, s": f"{duplicates:.1f}" if duplicates else "",
                    "adding 10 images in Python, s": f"{isolated(index_seconds, folder, photos[:10])[0]:.1f}",
                    "adding 10 images from the shell, s": f"{adding:.1f}",
                }
            )
            shutil.rmtree(folder / "index")
    header, *rows = ([name, *(column[name] for column in columns)] for name in columns[0])
    return Table(header, rows)
