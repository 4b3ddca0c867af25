"""Recipes as dicts, plugins as classes, torch data sets, notebooks, and the public names."""

import inspect
import json
import shutil
from pathlib import Path
from unittest.mock import Mock

import nbclient
import nbformat
import numpy as np
import pytest
import torch
from helpers import AML, ROOT, TINY, docs_code, picture, python, read_log
from plugins import own_teacher
from torchvision import transforms
from torchvision.datasets import ImageFolder

import distillkit
from distillkit import DistillkitError, Loss, check, compare, evaluate, run

SMALL = {"teacher": TINY | {"size": 48}, "student.size": 32, "phases.teacher.steps": 1, "phases.distill.steps": 2}


def weights(folder):
    return (folder / "student/model.safetensors").read_bytes()


def test_a_dict_is_the_file(photos, finished, tmp_path, monkeypatch):
    monkeypatch.chdir(photos.parent)
    recipe = AML | {"data": {"root": photos.name}, "phases.distill.learn": ("student",), "seed": np.int64(0)}
    before = repr(recipe)
    run(recipe, tmp_path)
    assert weights(tmp_path) == weights(finished) and repr(recipe) == before


def test_the_docs_example_runs_in_a_notebook_and_shows_its_progress(photos, tmp_path):
    shutil.copytree(photos, tmp_path / "photos")
    code = docs_code("python.md", "ImageFolder").replace('out="runs/a"', f'out="runs/a", overrides={SMALL!r}')
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code)])
    nbclient.execute(notebook, cwd=tmp_path, timeout=200)
    outputs = notebook.cells[0].outputs
    shown = [output.data["text/plain"] for output in outputs if output.output_type == "display_data"]
    assert any("teacher" in text and "1/1" in text for text in shown)
    assert any("distill" in text and "2/2" in text and "loss" in text for text in shown)
    score = json.loads((tmp_path / "runs/a/metrics.json").read_text())["retrieval"]["asymmetric"]["map"]
    assert f"{score}\n" in [output.get("text") for output in outputs] and "cosine" in read_log(tmp_path / "runs/a")[-1]


def scaled(factor):
    class Scaled(Loss):
        def forward(self, step):
            return factor + 0 * step.student.raw.sum()

    return Scaled


def test_two_classes_of_one_name_are_told_apart(recipe, tmp_path):
    recipes = [{"extends": str(recipe), "phases.distill.losses.mine.type": scaled(factor)} for factor in (2, 3)]
    summary = compare(recipes, tmp_path / "both", seeds=1)
    assert [row["name"] for row in summary["rows"]] == ["aml 1", "aml 2"]
    runs = [tmp_path / row["runs"][0] for row in summary["rows"]]
    assert [read_log(folder)[-1]["mine"] for folder in runs] == [2, 3]
    assert run(recipes[0] | {"phases.distill.losses.mine.type": scaled(2)}, runs[0])
    with pytest.raises(DistillkitError, match="holds a different run"):
        run(recipes[1], runs[0])


def test_a_teacher_may_be_a_function_and_a_suite_a_dict(recipe, tmp_path):
    base = {"extends": recipe, "teacher": {"backbone": own_teacher}, "student": TINY}
    summary = compare({"base": base, "grid": {"student.size": [24, 32]}, "seeds": 1}, tmp_path)
    assert [row["size"] for row in summary["rows"]] == [24, 32]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"phases.distill.losses.mine.type": scaled(1)()}, "cannot hold a Scaled; give a plugin as"),
        ({"phases.distill.losses.absolute.power": torch.nn.ReLU()}, r"absolute\.power: a recipe cannot hold"),
        ({"teacher.backbone": torch.nn.ReLU()}, "give a function that returns the module"),
        ({"data.root": torch.utils.data.TensorDataset(torch.zeros(1))}, r"give a Dataset as data\.dataset"),
    ],
)
def test_other_objects_are_refused(recipe, overrides, message):
    with pytest.raises(DistillkitError, match=message):
        check(recipe, overrides)


FORMS = {
    "files": lambda root: ImageFolder(root),
    "PIL": lambda root: ImageFolder(root, lambda image: image),
    "floats": lambda root: ImageFolder(root, transforms.ToTensor()),
    "uint8": lambda root: ImageFolder(root, transforms.PILToTensor(), torch.tensor),
    "arrays": lambda root: ImageFolder(root, np.array),
    "paths": lambda root: ImageFolder(root).samples,
    "bytes": lambda root: [
        {"image": Path(path).read_bytes(), "label": label} for path, label in ImageFolder(root).samples
    ],
}


@pytest.fixture(scope="module")
def split_photos(photos, tmp_path_factory):
    root = tmp_path_factory.mktemp("split")
    for number, folder in enumerate(sorted(photos.iterdir())):
        shutil.copytree(folder, root / ("train", "test")[number > 6] / folder.name)
    return root, run(AML, root / ".run", {"data.root": root})


@pytest.mark.parametrize("form", FORMS)
def test_a_dataset_gives_the_weights_and_scores_of_its_files(split_photos, tmp_path, form):
    root, expected = split_photos
    found = run(AML, tmp_path, {"data.dataset": {split: FORMS[form](root / split) for split in ("train", "test")}})
    assert found["retrieval"] == expected["retrieval"]
    ours, theirs = (distillkit.load_model(folder / "student").embed(picture(1)) for folder in (tmp_path, root / ".run"))
    assert np.array_equal(ours, theirs)


def test_a_dataset_is_split_known_by_its_content_and_never_run_from_a_stored_recipe(recipe, photos, tmp_path):
    (code := tmp_path / "mine.py").write_text(
        f"from torchvision.datasets import ImageFolder\ndef photos(): return ImageFolder({str(photos)!r})"
    )
    metrics = run(recipe, tmp_path / "run", {"data.dataset": f"{code}:photos"})
    assert (metrics["data"]["train_images"], metrics["data"]["test_images"]) == (35, 15)
    assert run(recipe, tmp_path / "run", {"data": ImageFolder(photos)}) == metrics
    assert evaluate(tmp_path / "run", {"data": ImageFolder(photos)})["retrieval"] == metrics["retrieval"]
    with pytest.raises(DistillkitError, match="give it again"):
        evaluate(tmp_path / "run")
    with pytest.raises(DistillkitError, match="say where the images are"):
        evaluate(tmp_path / "run", {"data.root": None})
    with pytest.raises(DistillkitError, match="holds a different run"):
        run(recipe, tmp_path / "run", {"data": ImageFolder(photos, transforms.Resize(40))})


@pytest.mark.parametrize("transform", [None, transforms.Resize(50)])
def test_an_image_folders_images_are_known_as_the_files_that_were_trained_on(finished, photos, tmp_path, transform):
    dataset = torch.utils.data.Subset(ImageFolder(photos, transform), range(49, 4, -1)) + ImageFolder(photos, transform)
    data = evaluate(shutil.copytree(finished, tmp_path / "run"), {"data": dataset})["data"]
    assert (data["trained_on_left_out"], data["queries"]) == (35, 15)


def test_bare_pixels_cannot_be_told_from_trained_files(finished, tmp_path, monkeypatch):
    monkeypatch.setattr("distillkit.console.log.warning", warn := Mock())
    dataset = [{"image": picture(scene, shot), "target": scene} for scene in range(4) for shot in range(2)]
    assert evaluate(shutil.copytree(finished, tmp_path / "run"), {"data": dataset})["headline"] == "map"
    assert "may have trained on test images" in warn.call_args.args[0]


def test_images_alone_are_unlabelled_or_originals_and_a_broken_one_is_left_out(recipe, copies_recipe, photos, tmp_path):
    images = [picture(number) for number in range(20)]
    assert check(recipe, {"data": images, "phases.teacher": None})["data"]["kind"] == "unlabelled"
    assert run(copies_recipe, tmp_path / "copies", {"data": images})["data"]["queries"] == 24
    (shutil.copytree(photos, tmp_path / "photos") / "class0/1.png").write_bytes(b"junk")
    assert list(check(recipe, {"data": ImageFolder(tmp_path / "photos", np.array)})["data"]["unreadable_files"]) == [
        "dataset[1]"
    ]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda root: ImageFolder(root, transforms.RandomRotation(20)), "random transforms"),
        (lambda root: ImageFolder(root, lambda image: transforms.ToTensor()(image) * 4 - 2), "remove any Normalize"),
        (lambda root: ImageFolder(root, target_transform=lambda _: [0, 1]), "one number or text"),
        (lambda root: {"learn": ImageFolder(root)}, "train, val and test"),
        (lambda root: torch.utils.data.DataLoader(ImageFolder(root)), "a length and an index"),
        (lambda root: [(picture(1), 0), (picture(2), None)], r"no label: dataset\[1\]"),
        (lambda root: [(5, 0)], "an image must be"),
    ],
)
def test_a_dataset_that_would_mislead_is_refused(recipe, photos, make, message):
    with pytest.raises(DistillkitError, match=message):
        check(recipe, {"data.dataset": make(photos)})


def test_public_names_are_listed_and_document_their_arguments():
    assert set(distillkit.__all__) < set(dir(distillkit))
    for name in distillkit.__all__:
        assert (thing := getattr(distillkit, name)).__doc__, name
        if inspect.isfunction(thing):
            wanted = [f"{argument}: " for argument in inspect.signature(thing).parameters]
            assert all(part in thing.__doc__ for part in [*wanted, "Returns:"]), name


def test_mypy_knows_the_public_names(tmp_path):
    names = "\n".join(f"reveal_type(distillkit.{name})" for name in distillkit.__all__)
    mistakes = "distillkit.run(5)\ndistillkit.runs\ndistillkit.Index('a').search('b')[0]['matches'][0]['scor']"
    (tmp_path / "program.py").write_text(f"import distillkit\n{mistakes}\n{names}")
    # Without the libraries, which take a minute to check.
    options = "--no-site-packages", "--ignore-missing-imports", "--follow-imports=silent", "--cache-dir", tmp_path
    lines = python("-m", "mypy", *options, tmp_path / "program.py", env={"MYPYPATH": str(ROOT)}).stdout.splitlines()
    assert [line.split(":")[1] for line in lines if ": error:" in line] == ["2", "3", "4"]
    revealed = [line for line in lines if "Revealed type" in line]
    assert len(revealed) == len(distillkit.__all__) and all('"def (' in line for line in revealed)
