"""Small photo sets and recipes that train in a second, from random weights."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from click.testing import CliRunner
from PIL import Image

from distillkit import Callback
from distillkit.cli import main
from distillkit.experiments.setup import Setup, load_recipe
from distillkit.losses.base import Context, NetworkInfo, Step
from distillkit.models.build import build_encoder
from distillkit.models.encoder import Output
from distillkit.recipe.schema import Teacher
from distillkit.recipe.text import to_yaml
from distillkit.training.loop import PhaseLoop
from distillkit.training.run_models import give_own_space

ROOT = Path(__file__).parent.parent
PLUGINS = Path(__file__).parent / "plugins.py"
TINY = {"backbone": "test_resnet", "pretrained": False}
RUNTIME = {"device": "cpu", "precision": "fp32", "log_every": 1}
AML = {
    "teacher": TINY | {"size": 48, "pool": "gem", "dim": 16},
    "student": {"size": 32, "init": "teacher"},
    "phases": {
        "teacher": {"learn": ["teacher"], "losses": {"triplet": {}}, "batch": 12, "steps": 3, "lr": 1e-3},
        "distill": {
            "learn": ["student"],
            "views": {"count": 3, "steps": {"crop": {}, "flip": {}, "jitter": {}, "mixup": {}}},
            "losses": {"absolute": {}, "relational_ts": {"weight": 0.7}, "relational_ss": {"weight": 0.7}},
            "batch": 5,
            "steps": 4,
            "lr": 1e-3,
        },
    },
    "runtime": RUNTIME,
}
COPIES = {
    "extends": "copies/small",
    "data": {"generated_queries": 24},
    "teacher": TINY | {"size": 32},
    "student": TINY | {"size": 32},
    "phases": {
        "joint": {
            "views": {"count": 2},
            "batch": 6,
            "steps": 3,
            "lr": 1e-3,
            "losses": {"multi_head": {"feature_dim": 8}},
        }
    },
    "runtime": RUNTIME,
}


def picture(scene, shot=0, size=(72, 64)):
    """A smooth random scene; its shots differ by a little."""
    colours = (
        np.random.default_rng(scene).random((4, 4, 3)) * 0.7
        + np.random.default_rng([scene, shot]).random((4, 4, 3)) * 0.3
    )
    tint = np.random.default_rng([scene, 99]).uniform(0.3, 1, 3)
    return Image.fromarray((255 * colours * tint).astype(np.uint8)).resize(size, Image.Resampling.BICUBIC)


def photo(name):
    return Image.open(ROOT / f"distillkit/data/demo_photos/{name}.webp").convert("RGB")


def save(image, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path)
    return path


def class_folders(root, classes=8, shots=5, first=0):
    for scene in range(first, first + classes):
        for shot in range(shots):
            save(picture(scene, shot), root / f"class{scene}" / f"{shot}.png")
    return root


def flat_folder(root, count, first=100):
    for scene in range(first, first + count):
        save(picture(scene), root / f"{scene}.png")
    return root


def write_yaml(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(to_yaml(value), encoding="utf-8")
    return path


def read_log(folder):
    return [json.loads(line) for line in (folder / "log.jsonl").read_text().splitlines()]


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def cli(*arguments):
    """In this process. An exception that would have printed a traceback is raised."""
    return CliRunner().invoke(main, [str(argument) for argument in arguments], catch_exceptions=False)


def python(*arguments, **options):
    environment = os.environ | options.pop("env", {})
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, env=environment, **options)


def encoder(backbone="test_resnet", size=32, **settings):
    torch.manual_seed(0)
    made = build_encoder(Teacher(backbone=backbone, pretrained=False, size=size, **settings), False)
    with torch.no_grad():  # as training would leave them, so that folding and freezing have something to get wrong
        for module in made.modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.weight.uniform_(0.5, 1), module.bias.normal_(0, 0.1)
                module.running_mean.normal_(0, 0.1), module.running_var.uniform_(0.8, 1.5)
    give_own_space(made)
    made.has_random_projection = False
    return made


def loop_of(recipe, phase, networks=None, overrides=None, callbacks=None):
    setup = Setup(load_recipe(recipe, overrides))
    networks = {role: net.place(setup.data.compute.device) for role, net in (networks or setup.models.initial).items()}
    return PhaseLoop(phase, setup.recipe.phases[phase], networks, setup.data, setup.recipe.seed, callbacks)


def after_each_step(action):
    watcher = Callback()
    watcher.after_step = action
    return [watcher]


def random_output(images=4, views=3, dim=6, channels=()):
    raw = torch.randn(images, views, dim, dtype=torch.float64, requires_grad=True)
    maps = tuple(torch.rand(images, views, c, 2, 2, dtype=torch.float64, requires_grad=True) for c in channels)
    return Output(torch.nn.functional.normalize(raw, dim=-1), raw, maps)


def step_of(student, teacher, labels=None, learners=("student",)):
    count = len(student.raw)
    labels = None if labels is None else torch.tensor(labels)
    return Step({"student": student, "teacher": teacher}, learners, 0, torch.arange(count), {}, slice(0, count), labels)


def context_of(images=12, classes=4, dim=6, channels=(), views=3):
    def info():
        embeddings = torch.nn.functional.normalize(torch.randn(images, dim))
        features = embeddings, *(torch.rand(images, c) for c in channels)
        return NetworkInfo(dim, channels, lambda: zip(*(values.split(7) for values in features)))

    networks = {"student": info(), "teacher": info()}
    return Context(networks, ("student",), images, classes, torch.arange(images) % classes, views, 10)


def docs_code(page, containing):
    """The code block of a docs page that holds this text."""
    blocks = re.findall(r"```\w+\n(.*?)```", (ROOT / "docs" / page).read_text(encoding="utf-8"), re.DOTALL)
    return next(block for block in blocks if containing in block)


def zero_a_block(path):
    data = bytearray(path.read_bytes())
    middle, length = len(data) // 2, min(4096, len(data) // 8)
    data[middle : middle + length] = bytes(length)
    path.write_bytes(data)
