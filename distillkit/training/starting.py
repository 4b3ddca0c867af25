"""Bringing a run's networks in, each when its first phase needs it."""

import torch

from distillkit.files import seed_from
from distillkit.models.build import copy_of_teacher
from distillkit.models.encoder import Encoder
from distillkit.training.features import start_projection
from distillkit.training.resources import Resources
from distillkit.training.zoom import set_zoom


def start_networks(
    networks: dict[str, Encoder], fresh: dict[str, Encoder], resources: Resources, student: bool, aligned: bool
) -> None:
    """Add the teacher to `networks` if it is not there yet, and with `student` the student too."""
    seed, settings = resources.recipe.seed, resources.recipe.student
    if "teacher" in fresh and "teacher" not in networks:
        torch.manual_seed(seed_from(seed, "teacher's projection"))
        start_projection(networks.setdefault("teacher", fresh["teacher"]), resources)
    if student and settings and "student" not in networks:
        torch.manual_seed(seed_from(seed, "student's projection"))
        networks["student"] = copy_of_teacher(networks["teacher"], settings) if settings.init else fresh["student"]
        if isinstance(settings.zoom, float):
            set_zoom(networks["student"], networks["teacher"], settings.zoom)
        start_projection(networks["student"], resources, networks["teacher"] if aligned else None)
        networks["untrained"] = networks["student"].clone()
