"""Embedding a folder of JPEGs with ResNet-18 at 224 px."""

from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import timm
import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

from benchmarks.harness import Settings, isolated, save_resnet18, shell_seconds, timed
from distillkit import load_image, load_model
from distillkit.data.listing import find_images
from distillkit.report.tables import Table
from distillkit.threads import cpu_count

FOLDERS = {"500 px": ((500, 375), 800), "12 megapixels": ((4000, 3000), 64)}


def write_photos(photos: Path, folder: Path, size: tuple[int, int], count: int) -> None:
    """Enlarged photos get grain, so that they take as many bytes as a camera's."""
    folder.mkdir(parents=True)
    rng = np.random.default_rng(0)
    for number, path in enumerate(islice(cycle(find_images(photos)), count)):
        grain = rng.integers(-6, 7, (size[1], size[0], 1), np.int16)
        pixels = (np.asarray(load_image(path).resize(size)) + grain).clip(0, 255)
        Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{number}.jpg", quality=90)


@torch.inference_mode()
def with_timm(folder: Path, device: str) -> float:
    model = timm.create_model("resnet18.tv_in1k", pretrained=True, num_classes=0).to(device).eval()
    images = ImageFolder(folder, timm.data.create_transform(**timm.data.resolve_model_data_config(model)))
    return timed(
        lambda: [model(batch.to(device)).cpu() for batch, _ in DataLoader(images, 32, num_workers=cpu_count())]
    )


def with_distillkit(model: Path, folder: Path, device: str) -> float:
    return timed(load_model(model, device).embed, find_images(folder))


def measure(settings: Settings) -> Table:
    rows = []
    for name, (size, count) in FOLDERS.items():
        with TemporaryDirectory() as scratch:
            model, folder, out = (Path(scratch, part) for part in ("model", "photos", "out.npz"))
            save_resnet18(model)
            write_photos(settings.photos, folder / "all", size, count)
            results = {
                "timm and a DataLoader": isolated(with_timm, folder, settings.device),
                "Model.embed": isolated(with_distillkit, model, folder, settings.device),
                "distillkit embed, start-up included": (
                    shell_seconds("embed", model, folder, "--out", out, "--device", settings.device),
                    "",
                ),
            }
        baseline = next(iter(results.values()))[0]
        rows += [
            [f"{count} of {name}", way, f"{count / s:.1f}", f"{baseline / s:.1f}x", peak]
            for way, (s, peak) in results.items()
        ]
    return Table(["JPEGs", "with", "images/s", "speed-up", "peak GB"], rows)
