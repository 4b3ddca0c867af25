"""The built-in view steps beside kornia's nearest augmentations."""

from statistics import median
from typing import Any

import kornia.augmentation as K

from benchmarks.harness import Settings, isolated, timed
from distillkit.data.items import Item
from distillkit.data.listing import find_images
from distillkit.files import file_digest
from distillkit.models.device import choose_device
from distillkit.models.spec import Preprocessing
from distillkit.report.tables import Table
from distillkit.views.plan import ViewPlan
from distillkit.views.render import load_source, render

VIEWS, TEACHER, STUDENT = 48, 224, 80
NEAREST: dict[str, tuple[str, dict[str, Any]]] = {
    "flip": ("RandomHorizontalFlip", {}),
    "grey": ("RandomGrayscale", {}),
    "turn": ("RandomRotation90", {"times": (1, 3)}),
    "rotate": ("RandomRotation", {"degrees": 25}),
    "perspective": ("RandomPerspective", {"distortion_scale": 0.2}),
    "jitter": ("ColorJitter", {"brightness": 0.4, "contrast": 0.4, "saturation": 0.4, "hue": 0.1}),
    "blur": ("RandomGaussianBlur", {"kernel_size": (23, 23), "sigma": (0.45, 3.4)}),
    "noise": ("RandomGaussianNoise", {"std": 0.05}),
    "jpeg": ("RandomJPEG", {"jpeg_quality": (15.0, 90.0)}),
    "mixup": ("RandomMixUpV2", {}),
}


def milliseconds(settings: Settings) -> list[list[str]]:
    device, paths = choose_device(settings.device), find_images(settings.photos)[:VIEWS]
    items = [Item(path, digest=file_digest(path)) for path in paths]
    sources = {row: load_source(item, TEACHER).to(device) for row, item in enumerate(items)}

    def views(size: int, entry: dict[str, Any] | None, afterwards: Any = None) -> str:
        plan = ViewPlan({"crop": {}} | ({"step": entry | {"p": 1}} if entry else {}), 1, TEACHER)
        preprocessing = Preprocessing(size=size, mean=(0, 0, 0), std=(1, 1, 1))

        def once() -> None:
            images = render(plan, plan.draw(0, items), sources, range(len(items)), len(items), preprocessing)[:, 0]
            (afterwards(images) if afterwards else images)[0, 0, 0, 0].item()  # waits for a GPU

        return f"{1000 * median(timed(once) for _ in range(7)):.0f}"

    rows = [["the crop alone", views(TEACHER, None), "", "", views(STUDENT, None), ""]]
    for name, (theirs, options) in NEAREST.items():
        ours, as_step = {"type": name}, {"type": f"kornia.augmentation:{theirs}", **options}
        direct = views(TEACHER, None, getattr(K, theirs)(**options, p=1))
        large, small = ([views(size, entry) for entry in (ours, as_step)] for size in (TEACHER, STUDENT))
        rows.append([f"{name}; {theirs}", *large, direct, *small])
    return rows


def measure(settings: Settings) -> Table:
    header = [f"ms for {VIEWS} views", f"built-in, {TEACHER} px", "kornia's as a step", "kornia's on the batch"]
    return Table([*header, f"built-in, {STUDENT} px", "kornia's as a step"], isolated(milliseconds, settings)[0])
