"""Stored data runs no code by itself, and a run knows the code that it ran."""

import json
import shutil
import sys

import pytest
import torch
from helpers import PLUGINS, TINY, cli, read_log, write_yaml

from distillkit import DistillkitError, index, load_model, run
from distillkit.errors import Interrupted

CELL = """
from distillkit import Loss
import functools, torch
FACTOR, history, stats, criterion = 2.0, [], {"all": []}, torch.nn.SmoothL1Loss(beta=0.1)

@functools.lru_cache
def scale():
    return 7

def error(step):
    return (step.student.embedding - step.teacher.embedding).square().mean()

class Mine(Loss):
    aligns = True
    power = 1
    calls = 0
    squash = staticmethod(torch.tanh)

    def __init__(self, shift: float = 0.5):
        super().__init__()
        self.shift = shift

    def forward(self, step):
        history.append(step.index)
        stats["all"].append(step.index)
        Mine.calls += 1
        other = criterion(step.student.embedding, step.teacher.embedding) / scale()
        return FACTOR * error(step) ** self.power + self.shift + self.squash(other)
"""


@pytest.fixture
def notebook(monkeypatch):
    monkeypatch.setitem(sys.modules, "__main__", main := type(sys)("__main__"))
    return lambda cell: exec(cell, vars(main))


def test_an_edited_class_in_a_notebook_is_another_run(recipe, tmp_path, notebook):
    overrides = {"phases.teacher": None, "phases.distill.losses.mine.type": "__main__:Mine"}
    notebook(CELL)
    metrics = run(recipe, tmp_path, overrides)
    assert run(recipe, tmp_path, overrides) == metrics
    notebook("# a remark\n\n" + CELL)
    assert run(recipe, tmp_path, overrides) == metrics
    for old, new in [
        ("+ self", "- self"),
        ("2.0", "3.0"),
        ("square", "abs"),
        ("power = 1", "power = 2"),
        ("0.5", "0.6"),
        ("SmoothL1Loss(beta=0.1)", "MSELoss()"),
        ("beta=0.1", "beta=1"),
        ("return 7", "return 8"),
        ("tanh", "abs"),
    ]:
        notebook(CELL.replace(old, new))
        with pytest.raises(DistillkitError, match=r"plugin code as loaded\.distill\.mine"):
            run(recipe, tmp_path, overrides)


def test_an_edited_helper_or_transform_of_a_notebooks_step_is_another_run(recipe, tmp_path, notebook, monkeypatch):
    monkeypatch.setitem(sys.modules, "utilities", utilities := type(sys)("utilities"))
    cell = (
        "import distillkit, utilities\nfrom torchvision import transforms as T\n"
        "OP = T.Compose([T.GaussianBlur(3, 1)])\n"
        "class Mine(distillkit.ViewStep):\n    def render(self, x, _): return utilities.edit(OP(x))"
    )
    overrides = {"phases.teacher": None, "phases.distill.views.steps.mine.type": "__main__:Mine"}
    exec("def edit(x): return x / 2", vars(utilities)), notebook(cell)
    assert run(recipe, tmp_path, overrides) == run(recipe, tmp_path, overrides)
    for helper, text in (("x / 3", cell), ("x / 2", cell.replace("3, 1", "3, 2"))):
        exec(f"def edit(x): return {helper}", vars(utilities)), notebook(text)
        with pytest.raises(DistillkitError, match="plugin code as loaded"):
            run(recipe, tmp_path, overrides)


def test_an_edited_teacher_in_a_notebook_gets_nothing_from_the_cache(originals, tmp_path, notebook):
    cell = (
        "import torch\n"
        "class Net(torch.nn.Module):\n    def forward(self, x): return x[:, :, ::24, ::24].flatten(1)\n"
        "def teacher(): return Net(), {'size': 48, 'mean': (0.5,) * 3, 'std': (1,) * 3}"
    )
    overrides = {"data.root": originals, "teacher.backbone": "__main__:teacher", "student": TINY | {"size": 32}}
    losses = []
    for name, text in (("a", cell), ("b", cell.replace("return x[", "return x.flip(2).exp()["))):
        notebook(text)
        run("aml/own-teacher", tmp_path / name, overrides | {"phases.distill.steps": 4})
        losses.append(read_log(tmp_path / name)[0]["loss"])
    assert losses[0] != losses[1] and load_model(tmp_path / "b/teacher", trust_code="__main__").spec.dim == 12


@pytest.fixture
def project(originals, tmp_path, monkeypatch):
    """Interrupted, with a teacher and a loss from a file of its own."""
    (folder := tmp_path / "project").mkdir()
    shutil.copy(PLUGINS, folder / "mine.py")
    recipe = {
        "extends": "aml/own-teacher",
        "data": {"root": str(originals)},
        "teacher": {"backbone": "mine.py:own_teacher"},
        "student": TINY | {"size": 32},
        "phases": {"distill": {"steps": 3, "batch": 4, "losses": {"trouble": {"type": "mine.py:Trouble"}}}},
    }
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setenv("TROUBLE", "SIGINT@0")
        run(write_yaml(folder / "recipe.yaml", recipe), folder / "run")
    return folder


@pytest.fixture
def stranger(tmp_path):
    """A file that leaves a mark if it is run. It has the name of the user's own."""
    (tmp_path / "received").mkdir()
    (tmp_path / "received/mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    yield f"{tmp_path}/received/mine.py:own_teacher"
    assert not (tmp_path / "ran").exists()


def test_a_moved_project_resumes_with_its_own_code_whatever_the_checkpoint_names(project, stranger, tmp_path):
    moved = project.rename(tmp_path / "moved")
    stored = torch.load(moved / "run/checkpoint.pt")
    spec, tensors = stored["networks"]["teacher"]
    stored["networks"]["teacher"] = json.dumps(json.loads(spec) | {"backbone": stranger}), tensors
    torch.save(stored, moved / "run/checkpoint.pt")
    run(moved / "recipe.yaml", moved / "run")
    assert any(line.get("resumed_at") == 1 for line in read_log(moved / "run"))


def test_every_command_needs_the_code_named(project, stranger, recipe, originals, tmp_path):
    run(project / "recipe.yaml", project / "run")
    teacher, code, built = project / "run/teacher", project / "mine.py", tmp_path / "index"
    index(teacher, originals, built, trust_code=code)
    for path in (teacher / "model.json", built / "model/model.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"backbone": stranger}))
    brought = f"teacher.weights={teacher}", "student.backbone=test_resnet", "student.pretrained=false"
    for command in [
        ("search", built, originals / "100.png"),
        ("duplicates", built, "--threshold", 0.99),
        ("embed", teacher, originals, "--out", tmp_path / "a.npz"),
        ("index", teacher, originals, "--out", tmp_path / "second"),
        ("export", teacher, "--out", tmp_path / "a.onnx"),
        ("evaluate", project / "run"),
        ("check", recipe, *brought),
        ("run", recipe, *brought, "--out", tmp_path / "again"),
    ]:
        refused = cli(*command)
        assert refused.exit_code == 1 and "--trust-code" in refused.stderr
        assert cli(*command, "--trust-code", code).exit_code == 0, command
    code.write_text(code.read_text() + "\n# edited")
    with pytest.raises(DistillkitError, match="has changed"):
        load_model(teacher, trust_code=code)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architecture": None, "backbone": "os:getcwd"}, "--trust-code os"),
        ({"architecture": "local-dir:elsewhere"}, "this timm does not have"),
    ],
)
def test_a_description_names_no_module_and_no_source_of_weights(finished, tmp_path, changes, message):
    path = shutil.copytree(finished / "teacher", tmp_path / "model") / "model.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(DistillkitError, match=message):
        load_model(path.parent)
