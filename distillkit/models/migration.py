"""Models of the formats 1 to 3."""

from torch import Tensor

from distillkit.models.spec import USUAL_CROP, ModelSpec, PartSpec


def upgrade_weights(spec: ModelSpec, tensors: dict[str, Tensor]) -> tuple[ModelSpec, dict[str, Tensor]]:
    """GeM's exponent and the background belonged to the encoder itself."""
    names = {"gem.p": "pooling.last.p" if spec.extra_stages else "pooling.p", "background": "postprocess.0.background"}
    if "background" in tensors:
        part = PartSpec(type="background", options={"images": len(tensors["background"])})
        spec = spec.model_copy(update={"postprocess": (part,)})
    return spec, {names.get(name, name): tensor for name, tensor in tensors.items()}


def with_zoom(student: ModelSpec, teacher: ModelSpec | None, is_its_teacher: bool = False) -> ModelSpec:
    """They hold only the narrowed crop. Unless it came from this teacher's, the usual crop counts as no zoom."""
    crop, seen = student.preprocessing.crop_fraction, (teacher and teacher.preprocessing.crop_fraction) or USUAL_CROP
    if student.format >= 4 or not crop:
        return student
    if not is_its_teacher and not (teacher and teacher.space == student.space):
        seen = min(seen, USUAL_CROP)
    return student.preprocessed(zoom=max(1.0, seen / crop))
