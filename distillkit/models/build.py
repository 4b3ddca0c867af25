"""Encoders as a recipe describes them."""

from collections.abc import Sequence

from distillkit.errors import DistillkitError
from distillkit.models.backbones import create_backbone
from distillkit.models.encoder import Encoder
from distillkit.models.saved import load_encoder
from distillkit.models.spec import USUAL_CROP, ModelSpec
from distillkit.models.weights_file import load_weights_file
from distillkit.recipe.schema import Network, Student


def build_encoder(
    network: Network, whole_image: bool, teacher: Encoder | None = None, trusted: Sequence[str] = ()
) -> Encoder:
    """A new projection is left unstarted, and such an encoder has no space yet. A student passes its teacher."""
    if network.is_saved_model:
        assert network.weights
        encoder = _adjusted(load_encoder(network.weights, trusted), network)
    else:
        encoder = _from_backbone(network, teacher)
    if whole_image:
        encoder.spec = encoder.spec.preprocessed(crop_fraction=None)
    return encoder


def _from_backbone(network: Network, teacher: Encoder | None) -> Encoder:
    assert network.backbone
    module, preprocessing, origin = create_backbone(network.backbone, network.pretrained and not network.weights)
    if network.weights:
        load_weights_file(module, network.weights)
    dim = network.dim or (teacher.spec.dim if teacher else "native")
    spec = ModelSpec(
        backbone=network.backbone,
        pool=network.pool or ("gem" if teacher else "native"),
        dim=0 if dim == "native" else dim,
        projected=dim != "native",
        normalize=network.normalize if network.normalize is not None else not teacher or teacher.spec.normalize,
        preprocessing=preprocessing,
        **origin,
    ).preprocessed(size=network.size or preprocessing.size)
    if teacher:  # both see the same part of an image, until the student zooms
        spec = spec.preprocessed(**teacher.spec.preprocessing.framing, interpolation="bilinear")
    elif spec.pool != "native" and spec.architecture:
        spec = spec.preprocessed(crop_fraction=USUAL_CROP, fit="crop", interpolation="bilinear")
    encoder = Encoder(module, spec)
    if not spec.projected:
        encoder.enter_own_space()
    return encoder


def copy_of_teacher(teacher: Encoder, student: Student) -> Encoder:
    spec = teacher.spec
    if not spec.architecture:
        raise DistillkitError("a copy of this teacher would need its code to load; set student.backbone to a timm name")
    if student.dim not in (None, spec.dim if spec.projected else "native", spec.dim) or student.pool not in (
        None,
        spec.pool,
    ):
        raise DistillkitError(
            f"a student that starts as the teacher has its pool ({spec.pool}) and dimension ({spec.dim}); "
            "remove student.pool and student.dim, or set student.backbone"
        )
    encoder = _adjusted(teacher.clone(), student)
    encoder.spec = encoder.spec.preprocessed(interpolation="bilinear")  # as its training views are resized
    return encoder


def _adjusted(encoder: Encoder, network: Network) -> Encoder:
    encoder.resize(network.size or encoder.size)
    if network.normalize not in (None, encoder.spec.normalize):
        encoder.describe(normalize=network.normalize)
        encoder.enter_own_space()
    return encoder
