"""Encoders as a recipe describes them."""

from collections.abc import Sequence

import torch

from distillkit.errors import DistillkitError
from distillkit.models.backbones import create_backbone
from distillkit.models.encoder import Encoder
from distillkit.models.part import build_part, check_per_image
from distillkit.models.pooling import POOLINGS
from distillkit.models.saved import load_encoder
from distillkit.models.slimming import cut_short, set_patch
from distillkit.models.spec import USUAL_CROP, ModelSpec
from distillkit.models.weights_file import load_weights_file
from distillkit.recipe.schema import Network, Student


def build_encoder(
    network: Network, whole_images: bool = False, teacher: Encoder | None = None, trusted: Sequence[str] = ()
) -> Encoder:
    """A student passes its teacher. Only a saved model that is unchanged comes with a space."""
    if network.is_saved_model:
        assert network.weights
        encoder = _adjusted(load_encoder(network.weights, trusted), network)
    else:
        encoder = _slimmed(_from_backbone(network, teacher), network)
    if whole_images:
        encoder.spec = encoder.spec.seeing_whole_images()
    return encoder


def _from_backbone(network: Network, teacher: Encoder | None) -> Encoder:
    assert network.backbone
    module, preprocessing, origin = create_backbone(network.backbone, network.pretrained and not network.weights)
    if network.weights:
        load_weights_file(module, network.weights)
    dim = network.dim or (teacher.spec.dim if teacher else "native")
    pooling, pool = build_part(POOLINGS, "gem" if teacher else "native", network.pool_entry, "pool")
    spec = ModelSpec(
        backbone=network.backbone,
        pool=pool,
        projection_dim=None if dim == "native" else dim,
        normalize=network.normalize if network.normalize is not None else not teacher or teacher.spec.normalize,
        preprocessing=preprocessing,
        **origin,
    ).preprocessed(size=network.size or preprocessing.size)
    if teacher:  # both start with the same part of an image
        spec = spec.preprocessed(**teacher.spec.preprocessing.framing, interpolation="bilinear")
    elif pool.type != "native" and spec.architecture:
        spec = spec.preprocessed(crop_fraction=USUAL_CROP, fit="crop", interpolation="bilinear")
    encoder = Encoder(module, pooling, spec)
    _check_pooling(encoder)
    return encoder


def copy_of_teacher(teacher: Encoder, student: Student) -> Encoder:
    """With another pooling or dimension, it keeps the teacher's backbone and gets a new projection."""
    spec = teacher.spec
    if not spec.architecture:
        raise DistillkitError("a copy of this teacher would need its code to load; set student.backbone to a timm name")
    encoder = teacher.clone()
    pooling, pool = build_part(POOLINGS, "", student.pool_entry, "pool") if student.pool else (None, spec.pool)
    if pooling and pool != spec.pool:
        encoder.set_pooling(pooling, pool)
    has_head = teacher.projection or any(layer.changes_embeddings for layer in teacher.postprocess)
    if pool != spec.pool or student.dim not in (None, spec.dim, None if has_head else "native"):
        encoder.reset_head(None if student.dim == "native" else student.dim or spec.dim)
        encoder.describe(space="")
        _check_pooling(encoder)
    encoder.spec = encoder.spec.preprocessed(interpolation="bilinear")  # as its training views are resized
    return _adjusted(encoder, student)


@torch.no_grad()
def _check_pooling(encoder: Encoder) -> None:
    if not (pool := encoder.spec.pool).code_digest:
        return
    if encoder.features(encoder.blank()).last.ndim == 2:
        raise DistillkitError(f"{encoder.spec.backbone} gives vectors, so there is no map for {pool.type} to pool")
    on_cpu = encoder.clone().cpu()  # a GPU's arithmetic depends on the batch
    images = torch.rand(on_cpu.blank(3).shape, generator=torch.Generator().manual_seed(0))
    images *= torch.tensor([1, 0.5, 0.1]).view(3, 1, 1, 1)
    check_per_image(lambda batch: on_cpu.pooling.read(on_cpu.features(batch)), images, f"the pooling {pool.type}")


def _slimmed(encoder: Encoder, network: Network) -> Encoder:
    if isinstance(network, Student) and network.patch:
        set_patch(encoder, network.patch)
    if isinstance(network, Student) and network.depth < 1:
        cut_short(encoder, network.depth)
    return encoder


def _adjusted(encoder: Encoder, network: Network) -> Encoder:
    encoder.resize(network.size or encoder.size)
    if network.normalize not in (None, encoder.spec.normalize):
        encoder.describe(normalize=network.normalize, space="")
    return _slimmed(encoder, network)
