import json
import shlex
import statistics

import pytest
from helpers import PLUGINS, TINY, cli, docs_code, python, snapshot

from distillkit.recipe.text import parse_yaml


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["data.root=nowhere"], "nowhere does not exist"),
        (["data.root=."], "no images in"),
        (["teacher.backbone=resnet_18"], "did you mean 'resnet18'"),
        (["teacher.backbone=resnet18.tv_in2k"], "timm has no weights"),
        (["teacher.weights=gone"], "do not exist"),
        (
            ["student.backbone=test_resnet", "student.pretrained=false", "student.dim=8"],
            "dimension 8 and the teacher 16",
        ),
        (["student.dim=8"], "dimension 8 and the teacher 16"),
        (["data.labelled=false"], "they need labels"),
        (["runtime.device=cuda:77"], "is not there"),
        (["student.whiten=16"], "remove student.whiten"),
        (["student.whiten_stages=[2]"], "do nothing without whiten"),
        (["student.whiten_pool=gem"], "do nothing without whiten"),
        ([f"seed={'x' * 5000}"], "xxx ... xxx"),
        (["seed"], "not KEY=VALUE"),
        (["phases.distill.lr=1e30"], "non-finite loss"),
        ([f"phases.distill.losses.x.type={PLUGINS}:NotScalar"], "must return a scalar"),
    ],
)
def test_bad_input_gets_one_message(recipe, tmp_path, monkeypatch, overrides, message):
    monkeypatch.chdir(tmp_path)
    result = cli("run", recipe, *overrides)
    assert (
        result.exit_code == 1 and message in result.stderr and result.stderr.count("error: ") == 1 and not result.stdout
    )


def test_unreachable_weights(recipe, tmp_path):
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path)}
    result = python(
        "-m", "distillkit", "check", recipe, "teacher.backbone=resnet18.tv_in1k", "teacher.pretrained=true", env=offline
    )
    assert (
        result.returncode == 1
        and "cannot get the weights of resnet18" in result.stderr
        and "Traceback" not in result.stderr
    )


def test_a_plugins_error_keeps_its_traceback(recipe, tmp_path):
    (tmp_path / "broken.py").write_text("open('no such file')")
    with pytest.raises(FileNotFoundError):
        cli("check", recipe, f"phases.distill.losses.x.type={tmp_path}/broken.py:X")


def test_a_folder_of_someone_elses_is_not_written_to(recipe, tmp_path):
    (tmp_path / "metrics.json").write_text("mine")
    before = snapshot(tmp_path)
    assert "--overwrite" in cli("run", recipe, "--out", tmp_path).stderr and snapshot(tmp_path) == before


def test_check_and_the_closing_table(recipe, finished):
    assert parse_yaml(cli("check", recipe).stdout, "stdout")["steps"] == {"teacher": 3, "distill": 4}
    score = json.loads((finished / "metrics.json").read_text())["retrieval"]["naive"]["map"]
    rows = [line.split()[:2] for line in cli("run", recipe, "--out", finished).stdout.splitlines()]
    assert ["naive", f"{100 * score:.1f}"] in rows


def test_a_printed_recipe_works_as_a_copy(tmp_path, photos):
    assert "aml/cub" in cli("recipes").stdout
    (tmp_path / "mine.yaml").write_text(cli("recipes", "aml/small").stdout)
    assert cli("check", tmp_path / "mine.yaml", f"data.root={photos}", "teacher.pretrained=false").exit_code == 0


def test_help_imports_nothing_heavy():
    result = python("-X", "importtime", "-m", "distillkit", "--help")
    assert " click\n" in result.stderr and not any(
        f" {name}\n" in result.stderr for name in ("torch", "numpy", "pydantic")
    )


def test_the_tutorial_runs_as_written(photos, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my_losses.py").write_text(docs_code("losses.md", "class Cosine"))
    (tmp_path / "mine.yaml").write_text(docs_code("losses.md", "my_losses.py:Cosine"))
    command = shlex.split(docs_code("losses.md", "distillkit compare"))[1:]
    tiny = {
        "data.root": photos,
        "teacher": json.dumps(TINY),
        "phases.teacher.steps": 1,
        "phases.distill.steps": 2,
    }
    result = cli(*command, *(f"--set={key}={value}" for key, value in tiny.items()))
    rows = json.loads((tmp_path / command[command.index("--out") + 1] / "results.json").read_text())["rows"]
    assert result.exit_code == 0 and [row["name"] for row in rows] == ["quickstart", "mine"]
    differences = [rows[1]["scores"][seed] - rows[0]["scores"][seed] for seed in "012"]
    margin = 4.303 * statistics.stdev(differences) / 3**0.5  # Student's t for two degrees of freedom
    assert rows[1]["difference"]["high"] == pytest.approx(statistics.mean(differences) + margin, abs=1e-4)


def test_overwrite_spares_a_folder_that_only_shares_a_name(recipe, tmp_path):
    (tmp_path / "teacher").mkdir()
    (tmp_path / "teacher" / "model.py").write_text("mine")
    assert cli("run", recipe, "--out", tmp_path, "--overwrite").exit_code == 0
    assert (tmp_path / "teacher" / "model.py").read_text() == "mine"


def test_check_names_every_unreadable_file(recipe, tmp_path):
    for number in range(9):
        (tmp_path / f"{number}.jpg").write_bytes(b"junk")
    result = cli("check", recipe, f"data.root={tmp_path}")
    assert result.exit_code == 1 and result.stderr.count("left out") == 9
