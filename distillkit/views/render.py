"""Drawn parameters and decoded images to pixels, at any size, on the images' device."""

from collections.abc import Callable, Mapping

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from distillkit.data.decoded import load_reduced
from distillkit.data.items import Item
from distillkit.models.spec import Preprocessing
from distillkit.views.geometry import Crop, cut
from distillkit.views.plan import Draws, ViewPlan
from distillkit.views.step import ViewStep, resize_views

CPU_SLICE_PIXELS = 4 * 224 * 224  # a step's temporaries then stay in the processor's cache
SOURCE_SIZES = 3  # a crop of a third of each side is still as sharp as an evaluation image


def load_source(item: Item, size: int, load: Callable[[Item, int], Image.Image] = load_reduced) -> Tensor:
    """(3, height, width) uint8, with enough pixels for views of this size."""
    return torch.from_numpy(np.array(load(item, SOURCE_SIZES * size))).permute(2, 0, 1)


def rows_needed(plan: ViewPlan, rows: range, count: int) -> list[int]:
    """The batch positions that rendering these rows reads: the rows, then their partners."""
    return [row % count for row in range(rows.start, min(rows.stop + plan.partners, rows.start + count))]


def render(
    plan: ViewPlan, draws: Draws, sources: Mapping[int, Tensor], rows: range, count: int, preprocessing: Preprocessing
) -> Tensor:
    """(rows, views, 3, height, width) from 0 to 1, for these rows of a batch of `count` images."""
    size, zoom = max(preprocessing.shape), preprocessing.zoom
    needed = rows_needed(plan, rows, count)
    images = [sources[row] for row in needed]
    drawn = {
        name: {key: values[needed].reshape(-1, *values.shape[2:]) for key, values in params.items()}
        for name, params in draws.items()
    }
    if not plan.in_pixels and (zoom == 1 or all(step.keeps_middle for step in _after_crop(plan).values())):
        views = _render_square(plan, drawn, images, preprocessing, size)
    else:  # the whole view, and then its middle
        edge = round(size * (zoom - 1) / 2)
        side = size + 2 * edge
        whole = {"size": side, "zoom": 1.0, "crop_fraction": min(1, zoom * (preprocessing.crop_fraction or 1))}
        unzoomed = preprocessing if zoom == 1 else preprocessing.model_copy(update=whole)
        views = _render_square(plan, drawn, images, unzoomed, plan.size if plan.in_pixels else side)
        views = resize_views(views, (side, side))[..., edge : edge + size, edge : edge + size]
    return resize_views(views, preprocessing.shape).unflatten(0, (-1, plan.count))[: len(rows)]


def _after_crop(plan: ViewPlan) -> dict[str, ViewStep]:
    """A leading crop, or a subclass that only draws its boxes another way, reads the full-resolution source."""
    steps = list(plan.steps.items())
    return dict(steps[1:] if steps and type(steps[0][1]).render is Crop.render else steps)


def _render_square(
    plan: ViewPlan, drawn: Draws, sources: list[Tensor], preprocessing: Preprocessing, size: int
) -> Tensor:
    """With a row for each view, in `drawn` and in the result."""
    steps = _after_crop(plan)
    crop = next(iter(drawn.values())) if len(steps) < len(plan.steps) else None
    canvas = torch.empty(len(sources) * plan.count, 3, size, size, device=sources[0].device)
    for index in range(len(canvas)):
        source = sources[index // plan.count]
        if crop and crop["on"][index]:
            box = _middle(crop["box"][index].tolist(), preprocessing.zoom)
        else:
            source, box = _as_evaluated(source, preprocessing)
        canvas[index] = cut(source, box, size)
    canvas /= 255
    for name, step in steps.items():
        _apply(step, drawn[name], canvas, plan.count)
    return canvas


def _as_evaluated(source: Tensor, preprocessing: Preprocessing) -> tuple[Tensor, list[float]]:
    """The source, padded if the model sees beyond it, and the part of that which it sees."""
    height, width = source.shape[1:]
    box = np.array(preprocessing.box(width, height))
    # How far the box reaches beyond each edge.
    left, top, right, bottom = np.ceil((box - (0, 0, width, height)) * (-1, -1, 1, 1)).clip(min=0).astype(int).tolist()
    if left or top or right or bottom:
        planes = zip(source, preprocessing.fill)
        source = torch.stack([F.pad(plane, (left, right, top, bottom), value=fill) for plane, fill in planes])
    height, width = source.shape[1:]
    return source, ((box + np.tile((left, top), 2)) / (width, height, width, height)).tolist()


def _middle(box: list[float], zoom: float) -> list[float]:
    margin = (1 - 1 / zoom) / 2
    # Each of (left, top, right, bottom) moves towards the edge that lies opposite.
    return [edge + margin * (opposite - edge) for edge, opposite in zip(box, box[2:] + box[:2])]


def _apply(step: ViewStep, drawn: dict[str, np.ndarray], canvas: Tensor, views_per_image: int) -> None:
    chosen, device = np.flatnonzero(drawn["on"]), canvas.device
    # An image's views lie together, so the same view of the next image is that many rows on.
    partners = canvas.roll(-views_per_image, 0) if step.takes_partner and len(chosen) else None
    at_once = max(1, CPU_SLICE_PIXELS // canvas.shape[-1] ** 2) if device.type == "cpu" else len(canvas)
    for start in range(0, len(chosen), at_once):
        part = chosen[start : start + at_once]
        params = {
            key: torch.from_numpy(values[part]).to("cpu" if key in step.on_host else device, non_blocking=True)
            for key, values in drawn.items()
        }
        unbroken = part[-1] - part[0] + 1 == len(part)  # a slice reads without copying
        index = slice(part[0], part[-1] + 1) if unbroken else torch.from_numpy(part).to(device, non_blocking=True)
        if partners is not None:
            params["partner_pixels"] = partners[index]
        canvas[index] = step.render(canvas[index], params)


def as_picture(view: Tensor, aspect: float = 1.0) -> Image.Image:
    picture = Image.fromarray(view.clamp(0, 1).mul(255).round().byte().permute(1, 2, 0).cpu().numpy())
    stretch = min(max(aspect, 1 / 4), 4) ** 0.5
    return picture.resize((round(picture.width * stretch), round(picture.height / stretch)))
