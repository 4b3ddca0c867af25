"""Fitting post-processors to trained models."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from distillkit.errors import DistillkitError
from distillkit.files import seed_from
from distillkit.models.base import readable_in
from distillkit.models.encoder import Encoder
from distillkit.models.part import build_part, check_per_image, is_close, keep_tensors
from distillkit.models.pooling import POOLINGS, MultiStage
from distillkit.models.postprocessing import POSTPROCESSORS, USUAL_IMAGES, PostProcessor
from distillkit.models.saved import restore_layer
from distillkit.models.spec import PartSpec
from distillkit.models.torch_model import frozen_copy
from distillkit.recipe.schema import Options, Phase, Recipe, ViewSettings
from distillkit.tasks.edited_queries import EDITS
from distillkit.tasks.run_data import RunData
from distillkit.training.batches import Batches, plan_for
from distillkit.training.features import readable_rows

VIEWS, IMAGES_AT_ONCE = 4, 8
KEY = "student.postprocess"
# A copy detector that does not train is still shown edits, so that whitening can play them down.
WITHOUT_TRAINING = Phase(learn=["student"], losses={"classify": {}}, views=ViewSettings(steps=EDITS), steps=1)
MOST_VIEWED_UNTRAINED = 256


def fit_postprocessors(
    students: Sequence[Encoder],
    everyone: Iterable[Encoder],
    recipe: Recipe,
    data: RunData,
    most_viewed: int | None = None,
) -> bool:
    """Returns whether the students have left their spaces. They must frame images alike, since they share views."""
    entries = recipe.student.postprocessors if recipe.student else {}
    built = POSTPROCESSORS.build_all(entries, KEY)
    batches = None
    phases = list(recipe.phases.values())
    if not phases and data.task.verifies:
        phases, most_viewed = [WITHOUT_TRAINING], min(most_viewed or MOST_VIEWED_UNTRAINED, len(data.splits.train))
    if entries and phases:
        plan, size = plan_for(phases[-1].views, everyone), students[0].spec.preprocessing.view_size
        batches = Batches(phases[-1], plan, data, seed_from(recipe.seed, "whitening"), False, size)
    inherited = [len(student.postprocess) for student in students]
    # One that only holds a background must see the final embeddings.
    for name in sorted(entries, key=lambda name: not built[name].changes_embeddings):
        torch.manual_seed(seed_from(recipe.seed, KEY, name))  # for the constructors; each fit is seeded again
        parts = [build_part(POSTPROCESSORS, name, entries[name], KEY) for _ in students]
        inherited = [_make_way(student, *part, old) for student, part, old in zip(students, parts, inherited)]
        inputs = [student.headless() if built[name].replaces_projection else student for student in students]
        views = _SharedViews(inputs, batches, most_viewed or len(data.splits.train))
        for student, source, (layer, spec) in zip(students, inputs, parts):
            torch.manual_seed(seed_from(recipe.seed, KEY, name))
            dim = source.spec.dim
            _fit(layer, _Features(source, data, views), name, entries[name])
            student.set_postprocess([*student.postprocess, layer], [*student.spec.postprocess, spec])
            if not layer.leaves_space and student.spec.dim != dim:
                raise DistillkitError(f"{KEY}.{name} says that it keeps the space, but it changes the dimension")
    return any(layer.leaves_space for layer in built.values())


def drop_stale_layers(network: Encoder) -> None:
    """After more training. Layers that the network trained through stay, but no background holds any longer."""
    kept = [pair for pair in zip(network.postprocess, network.spec.postprocess) if pair[0].changes_embeddings]
    network.set_postprocess([layer for layer, _ in kept], [spec for _, spec in kept], network.spec.dim)
    for layer, _ in kept:
        layer._buffers.pop("background", None)


def _make_way(student: Encoder, layer: PostProcessor, spec: PartSpec, inherited: int) -> int:
    """Remove what this layer replaces. `inherited` layers came with a saved model; returns how many of them stay."""
    if not layer.replaces_projection:
        stay = next((place for place in range(inherited) if student.spec.postprocess[place].name == spec.name), None)
        if stay is not None:
            student.set_postprocess(student.postprocess[:stay], student.spec.postprocess[:stay])
        return inherited if stay is None else stay
    if len(student.postprocess) > inherited:
        raise DistillkitError(f"{KEY}: {spec.type} replaces all that follows the pooling, so it must come first")
    pooling = student.pooling.last if isinstance(student.pooling, MultiStage) else student.pooling
    pool = student.spec.pool
    if layer.pool and layer.pool != pool.type:
        pooling, pool = build_part(POOLINGS, layer.pool, {}, KEY)
    student.set_pooling(pooling, pool, tuple(sorted(set(layer.stages))), layer.pool or student.spec.extra_pool)
    student.reset_head(None)
    return 0


def _fit(layer: PostProcessor, features: "_Features", name: str, entry: Options) -> None:
    """It must also work when it is made again from its tensors, as loading the model will."""
    dim = features.network.spec.dim
    layer.setup(dim)
    layer.fit(features)
    keep_tensors(layer.eval())
    rows = torch.nn.functional.normalize(torch.randn(4, dim))
    expected = layer(rows.clone())
    if not isinstance(expected, Tensor) or expected.ndim != 2 or len(expected) != len(rows):
        raise DistillkitError(f"{KEY}.{name}: `forward` must give a tensor of (images, width)")
    check_per_image(layer, rows, f"{KEY}.{name}")
    if (background := getattr(layer, "background", None)) is not None and background.shape[1:] != expected.shape[1:]:
        raise DistillkitError(f"{KEY}.{name}: its `background` must be a tensor of rows like those that it gives")
    advice = f"{KEY}.{name} would not survive saving. Keep what `fit` finds as tensors, and build layers in `setup`"
    try:
        again = restore_layer(POSTPROCESSORS.build(name, entry, KEY), dim, layer.state_dict(), name).eval()(rows)
    except Exception as error:
        raise DistillkitError(advice) from error
    if not is_close(again, expected):
        raise DistillkitError(advice)


@dataclass
class _SharedViews:
    """Rendering takes longer than a small network does, so all the networks embed each view."""

    networks: list[Encoder]
    batches: Batches | None
    most_images: int
    _found: dict[int, list[Tensor]] = field(default_factory=dict)

    @torch.no_grad()
    def embedded_by(self, network: Encoder, images: int) -> Tensor:
        if not self.batches:
            return torch.zeros(0, network.spec.dim)
        if images not in self._found:
            frozen, compute, parts = list(map(frozen_copy, self.networks)), self.batches.compute, []
            for position in range(-(-min(images, self.most_images) // IMAGES_AT_ONCE)):
                views = self.batches.sample(IMAGES_AT_ONCE, VIEWS, network.spec.preprocessing, position)
                with compute.autocast():
                    parts.append([one(views.to(compute.device)).embedding.cpu() for one in frozen])
            self._found[images] = [torch.cat(rows) for rows in zip(*parts)]
        return self._found[images][self.networks.index(network)]


class _Features:
    """`TrainingFeatures`, from one network."""

    def __init__(self, network: Encoder, data: RunData, views: _SharedViews) -> None:
        self.network, self._data, self._views = network, data, views
        is_pooled = not network.projection and not network.postprocess
        stages = network.spec.extra_stages if is_pooled else ()
        channels = network.stage_channels() if stages else ()
        self.widths = [channels[stage - 1] for stage in stages]
        self.widths.append(network.spec.dim - sum(self.widths))

    def embeddings(self, images: int = USUAL_IMAGES) -> Tensor:
        return readable_rows(self._data.embed_sample(self.network, images))[0]

    def labels(self, images: int = USUAL_IMAGES) -> Tensor:
        if (labels := self._data.splits.labels) is None:
            raise DistillkitError("a post-processor reads labels, but the data has none")
        readable = readable_in(self._data.embed_sample(self.network, images))
        return torch.from_numpy(labels[self._data.sample(images)][readable])

    def view_embeddings(self, images: int = USUAL_IMAGES) -> Tensor:
        return self._views.embedded_by(self.network, images)
