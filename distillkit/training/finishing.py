"""What is fitted to a trained student: whitening, and the background for score normalisation."""

import torch
from torch import Tensor

from distillkit.files import seed_from
from distillkit.models.encoder import Encoder
from distillkit.models.projection import set_projection, whitening
from distillkit.models.torch_model import frozen_copy
from distillkit.recipe.schema import Student
from distillkit.training.batches import Batches
from distillkit.training.features import readable_rows, sample_of
from distillkit.training.resources import Resources

WHITENING_IMAGES, VIEWS, IMAGES_AT_ONCE = 4096, 4, 8


def finish_student(student: Encoder, settings: Student, zoom: float, resources: Resources) -> None:
    """Both come from training images alone."""
    if settings.whiten:
        if settings.whiten_pool:
            student.pool_all_by_gem()
        _whiten(student, settings.whiten, sorted(set(settings.whiten_stages)), zoom, resources)
    if settings.background:
        embeddings = resources.embedder(student, sample_of(resources.dataset.train, settings.background))
        student.background = readable_rows(embeddings)[0].half()


def _whiten(student: Encoder, dim: int, stages: list[int], zoom: float, resources: Resources) -> None:
    student.describe(extra_stages=tuple(stages))
    pooler, items = student.unprojected(), sample_of(resources.dataset.train, WHITENING_IMAGES)
    originals = readable_rows(resources.embedder(pooler, items))[0]
    channels = student.stage_channels() if stages else ()
    widths = [channels[stage - 1] for stage in stages]
    # Shallow stages vary far less than the last, and would be lost beside it.
    parts = originals.split([*widths, originals.shape[1] - sum(widths)], 1)
    scales = torch.cat([(part.var(0, correction=0).sum() + 1e-12).rsqrt().expand(part.shape[1]) for part in parts])
    weight, bias = whitening(torch.cat([originals, *_edited(pooler, len(items), zoom, resources)]) * scales, dim)
    set_projection(student, weight * scales, bias)


@torch.no_grad()
def _edited(pooler: Encoder, images: int, zoom: float, resources: Resources) -> list[Tensor]:
    """Features of views like the last phase's. Whitening then plays down what edits change."""
    if not (phases := list(resources.recipe.phases.values())):
        return []
    seed = seed_from(resources.recipe.seed, "whitening")
    batches = Batches(phases[-1], resources, seed, False, round(pooler.size * zoom))
    frozen, features = frozen_copy(pooler), []
    for position in range(-(-images // IMAGES_AT_ONCE)):
        pixels = batches.sample(IMAGES_AT_ONCE, VIEWS, pooler.spec.preprocessing, position, zoom)
        with resources.autocast():
            features.append(frozen(pixels.to(pooler.device)).embedding.cpu())
    return features
