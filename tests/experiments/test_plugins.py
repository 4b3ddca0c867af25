"""Each kind of plugin, written as a user would, outside the package."""

import json
import shutil
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from helpers import PLUGINS, RUNTIME, TINY, cli, docs_code, encoder, loop_of, picture, python, read_log
from torch import nn

from distillkit import (
    Callback,
    DistillkitError,
    Index,
    Pooling,
    PostProcessor,
    ViewStep,
    check,
    evaluate,
    index,
    load_model,
    run,
)
from distillkit.errors import Interrupted
from distillkit.experiments.setup import Setup, load_recipe
from distillkit.models.build import copy_of_teacher
from distillkit.models.part import make_room
from distillkit.models.saved import save_encoder
from distillkit.recipe.schema import Student
from distillkit.views import Crop

EXAMPLES = ("class Dim", "class AttentionPool", "class PCA", "class EarlyStop")
NO_TEACHER_PHASE = {"phases.teacher": None}


@pytest.fixture(scope="module")
def project(tmp_path_factory, photos):
    """The docs' recipe and classes, run by the command in a process of its own."""
    folder = tmp_path_factory.mktemp("project")
    (folder / "mine.py").write_text("\n\n".join(docs_code("plugins.md", example) for example in EXAMPLES))
    (folder / "mine.yaml").write_text(docs_code("plugins.md", "extends: quickstart"))
    result = python("-m", "distillkit", "run", "mine.yaml", "--out", "run", *tiny(photos), cwd=folder)
    assert result.returncode == 0, result.stderr
    return folder


def tiny(photos):
    small = {
        "teacher": TINY | {"size": 96, "dim": 32},
        "student.size": 64,
        "runtime": RUNTIME,
        "phases.teacher.steps": 1,
    }
    small |= {"phases.distill.steps": 60, "phases.distill.callbacks.patience.patience": 3}
    return [f"data.root={photos}", *(f"{key}={json.dumps(value)}" for key, value in small.items())]


def test_the_docs_view_step_and_callback(project):
    overrides = {"phases.distill.views.steps": dict.fromkeys(("crop", "jitter", "mixup", "posterize"))}
    loop = loop_of(project / "run/recipe.yaml", "distill", overrides=overrides)
    batch, rule = loop.batches.load(0), loop.networks["student"].spec.preprocessing
    drawn, dimmed = batch.draws["student"]["dim"], batch.render("student", batch.rows, rule)
    factors = torch.tensor(np.where(drawn["on"], drawn["factor"], 1)).view(-1, 1, 1, 1)
    assert 0.4 <= factors.min() < 1 == factors.max()
    drawn["on"][:] = False
    torch.testing.assert_close(dimmed, factors * batch.render("student", batch.rows, rule))

    losses = [line["loss"] for line in read_log(project / "run") if line["phase"] == "distill"]
    steps = json.loads((project / "run/metrics.json").read_text())["phases"]["distill"]["steps"]
    assert steps == len(losses) == np.argmin(losses) + 1 + 3 < 60


def test_the_docs_pooling_learns_and_its_post_processor_leaves_the_space(project):
    student, untrained = (
        load_model(project / "run" / role, trust_code=project / "mine.py") for role in ("student", "untrained")
    )
    assert not torch.equal(student.encoder.pooling.score.weight, untrained.encoder.pooling.score.weight)
    assert student.embed(picture(1)).shape == untrained.embed(picture(1)).shape == (1, 16)
    assert student.spec.space != load_model(project / "run/teacher").spec.space
    scores = json.loads((project / "run/metrics.json").read_text())["retrieval"]
    assert (
        "asymmetric" not in scores and evaluate(project / "run", trust_code=project / "mine.py")["retrieval"] == scores
    )


def test_the_folder_needs_its_code_and_the_export_none(project, tmp_path):
    moved = shutil.copytree(project, tmp_path / "moved")
    code, model, exported = moved / "mine.py", moved / "run/student", tmp_path / "student.onnx"
    expected = load_model(model, trust_code=code).embed(picture(1))
    assert "--trust-code mine.py" in cli("export", model, "--out", exported).stderr
    assert cli("export", model, "--out", exported, "--trust-code", code).exit_code == 0
    code.write_text(code.read_text() + "\nclass Another: ...")
    assert np.array_equal(load_model(model, trust_code=code).embed(picture(1)), expected)
    code.write_text(code.read_text().replace("softmax(2)", "softmax(2).cumsum(2)"))
    with pytest.raises(DistillkitError, match="now gives other embeddings"):
        load_model(model, trust_code=code)
    code.unlink()
    np.testing.assert_allclose(load_model(exported).embed(picture(1)), expected, atol=1e-4)
    assert str(project).encode() not in exported.read_bytes()


@pytest.mark.parametrize(
    ("example", "key", "entry"),
    [
        ("class Dim", "phases.distill.views.steps.some_of.steps.mine", "Dim"),
        ("class AttentionPool", "student.pool", "AttentionPool"),
        ("class PCA", "student.postprocess.mine", "PCA"),
        ("class EarlyStop", "phases.distill.callbacks.mine", "EarlyStop"),
    ],
)
def test_each_kind_has_checked_options_and_counts_in_the_identity(recipe, tmp_path, example, key, entry):
    (code := tmp_path / "mine.py").write_text(docs_code("plugins.md", example))
    with pytest.raises(DistillkitError, match=rf"{key}\.wrong: unknown key"):
        load_recipe(recipe, {key: {"type": f"{code}:{entry}", "wrong": 1}})
    with pytest.raises(DistillkitError, match=rf"{key}: .* is not a subclass of distillkit\."):
        load_recipe(recipe, {key: {"type": f"{PLUGINS}:Queue"}})
    before = Setup(load_recipe(recipe, {key: {"type": f"{code}:{entry}"}})).identity()
    code.write_text(code.read_text() + "\nSCALE = 2")
    changes = Setup(load_recipe(recipe, {key: {"type": f"{code}:{entry}"}})).identity().changes_from(before.values)
    assert any(change.startswith(f"plugin source.{key}") for change in changes)


@pytest.mark.parametrize(
    ("key", "code"),
    [
        ("teacher.pool", "class Mine(Pooling):\n def forward(self, maps): return (maps + SHIFT).mean((2, 3))"),
        ("phases.distill.views.steps.mine", "class Mine(ViewStep):\n def render(self, x, _): return x * SHIFT"),
        (
            "phases.distill.views.steps.mine",
            "class Mine(RandomInvert):\n def apply_transform(self, x, *_, **__): return x * SHIFT",
        ),
    ],
)
def test_an_edited_plugin_gets_nothing_from_the_cache(recipe, tmp_path, monkeypatch, key, code):
    def last_loss(name, shift, cache):
        imports = "from distillkit import Pooling, ViewStep\nfrom kornia.augmentation import RandomInvert"
        (tmp_path / "mine.py").write_text(f"{imports}\nSHIFT = {shift}\n{code}")
        monkeypatch.setenv("DISTILLKIT_CACHE", str(tmp_path / cache))
        run(recipe, tmp_path / name, NO_TEACHER_PHASE | {key: {"type": f"{tmp_path}/mine.py:Mine"}})
        return read_log(tmp_path / name)[-1]["loss"]

    assert last_loss("first", 0.9, "shared") != last_loss("edited", 0.2, "shared") == last_loss("cold", 0.2, "own")


def test_a_default_that_is_written_out_or_added_later_changes_no_run(recipe, finished):
    explicit = {
        "phases.distill.losses.absolute": {"power": 2, "weight": 1, "type": "absolute"},
        "student.postprocess": {},
    }
    identity = Setup(load_recipe(recipe, explicit)).identity()
    stored = json.loads((finished / "run.json").read_text())["identity"]
    del stored["phases"]["distill"]["table_lr"], stored["phases"]["distill"]["callbacks"]
    assert identity.changes_from(stored) == []
    other = Setup(load_recipe(recipe, {"phases.distill": {"table_lr": 0.5, "losses": {"absolute": {"power": 1}}}}))
    assert sorted(other.identity().changes_from(stored)) == [
        "phases.distill.losses.absolute.power: 2 -> 1",
        "phases.distill.table_lr: 1.0 -> 0.5",
    ]


def test_a_copy_with_a_new_pooling_keeps_the_backbone_and_lands_in_the_teachers_space(recipe, tmp_path):
    teacher = encoder(pool="gem", dim=16)
    student = copy_of_teacher(teacher, Student(pool="max"))
    torch.testing.assert_close(student.backbone.state_dict(), teacher.backbone.state_dict())
    assert (student.spec.pool.type, student.spec.dim, teacher.spec.pool.type) == ("max", 16, "gem")
    run(recipe, tmp_path, {"student.pool": "max"})
    teacher, student, untrained = (load_model(tmp_path / role).spec for role in ("teacher", "student", "untrained"))
    assert student.space == teacher.space != untrained.space and student.pool.type == "max"


@pytest.mark.parametrize("aspect", [1, 2])
def test_a_transformers_patches_come_as_their_grid(aspect):
    model = encoder("test_vit", 64, pool="avg")
    model.spec = model.spec.preprocessed(aspect=aspect)
    features = model.features(torch.rand(2, 3, 64 * aspect, 64))
    assert features.last.shape[2:] == (4 * aspect, 4)
    assert torch.equal(features.last[:, :, 1, 2], features.output[:, 1 + 4 + 2])


class Whiten(PostProcessor):
    """What `student.whiten` and `student.background` can do, on the public interface alone."""

    replaces_projection, stages, pool = True, (2, 3), "gem"

    def fit(self, features):
        assert len(features.widths) == 3 and len(features.labels()) == len(features.embeddings())
        self.mean = features.view_embeddings().mean(0)
        self.background = nn.functional.normalize(self(features.embeddings(5)))

    def forward(self, embeddings):
        return embeddings - self.mean


def test_a_plugin_can_pool_stages_and_normalise_scores(copies_recipe, originals, tmp_path):
    run(copies_recipe, tmp_path / "run", {"student.postprocess.mine.type": Whiten})
    model = load_model(tmp_path / "run/student")
    assert model.spec.dim == sum(model.encoder.stage_channels()[1:]) and model.background.shape == (5, model.spec.dim)
    index(tmp_path / "run/student", originals, tmp_path / "index")
    best = Index(tmp_path / "index").search((originals / "101.png").read_bytes(), verify=False)[0]["matches"][0]
    assert best["path"].endswith("101.png") and abs(best["score"] - 1) > 0.01


def test_a_post_processor_that_keeps_the_space_is_scored_there(recipe, finished, tmp_path):
    class Scale(PostProcessor):
        keeps_space = True

        def forward(self, embeddings):
            return 2 * embeddings

    metrics = run(recipe, tmp_path, {"student.postprocess.mine.type": Scale})
    expected = json.loads((finished / "metrics.json").read_text())["retrieval"]["asymmetric"]
    assert metrics["retrieval"]["asymmetric"] == pytest.approx(expected)
    assert load_model(tmp_path / "student").spec.space == load_model(tmp_path / "teacher").spec.space


def test_a_whitened_student_trains_further_and_is_whitened_once(copies_recipe, finished_copies, tmp_path):
    start = {"student.weights": finished_copies / "student"}
    run(copies_recipe, tmp_path / "plain", start)
    run(copies_recipe, tmp_path / "again", start | {"student.whiten": 8, "student.background": 4})
    plain, again = (load_model(tmp_path / name / "student") for name in ("plain", "again"))
    assert (plain.spec.dim, plain.background) == (16, None)
    assert [part.type for part in again.spec.postprocess] == ["whiten", "background"] and again.background.shape == (
        4,
        8,
    )


class Random(ViewStep):
    def render(self, images, params):
        return images * torch.rand(())


class Cuts(ViewStep):
    def render(self, images, params):
        return images[..., 1:]


class OneDraw(Crop):
    def draw(self, rng, aspects):
        return {"box": np.array([0, 0, 1, 1])}


class Flat(Pooling):
    def forward(self, maps):
        return maps.mean((2, 3), keepdim=True)


class Forgets(PostProcessor):
    shift = 0.0

    def fit(self, features):
        self.shift = features.embeddings().abs().mean().item()

    def forward(self, embeddings):
        return embeddings - self.shift


class Centres(PostProcessor):
    def forward(self, embeddings):
        return embeddings - embeddings.mean(0)


class Drops(Pooling):
    def forward(self, maps):
        return nn.functional.dropout(maps, 0.2).mean((2, 3))


@dataclass
class Unmade(Pooling):
    def forward(self, maps):
        return maps.mean((2, 3))


class Claims(PostProcessor):
    keeps_space = True

    def forward(self, embeddings):
        return embeddings[:, :4]


class Misspelt(Callback):
    def on_step_end(self, loop):
        pass


@pytest.mark.parametrize(
    ("key", "plugin", "message"),
    [
        ("phases.distill.views.steps.mine", Random, "another result each time"),
        ("phases.distill.views.steps.mine", Cuts, "of its input's shape"),
        ("phases.distill.views.steps.mine", OneDraw, "a row for each view"),
        ("student.pool", Flat, r"must give \(images, width\)"),
        ("student.postprocess.mine", Forgets, "would not survive saving"),
        ("student.postprocess.mine", Centres, "another result when it is alone"),
        ("student.pool", Drops, "another result when it is alone"),
        ("student.pool", Unmade, "must call super"),
        ("student.postprocess.mine", Claims, "changes the dimension"),
        ("student.postprocess.mine", Whiten, "would then replace its projection"),
        ("phases.distill.callbacks.mine", Misspelt, "has no setup or before_step or after_step or finish method"),
    ],
)
def test_a_plugin_that_would_mislead_is_refused(recipe, key, plugin, message):
    with pytest.raises(DistillkitError, match=message):
        check(recipe, {key: {"type": plugin}})


def test_a_pooling_that_never_learns_or_never_runs_is_noticed(recipe, project):
    pool = f"teacher.pool={project}/mine.py:AttentionPool"
    assert "no phase trains the teacher" in cli("check", recipe, pool, "phases.teacher=null").stderr
    assert "no phase trains" not in cli("check", recipe, pool).stderr
    own = f"teacher.backbone={PLUGINS}:own_teacher", "student.backbone=test_resnet", "student.pretrained=false"
    assert "no map" in cli("check", recipe, *own, f"teacher.pool={__name__}:Flat").stderr


class Count(Callback):
    def __init__(self, as_array: bool = False):
        self.steps, self.as_array = [], as_array

    def before_step(self, loop):
        self.steps.append(loop.step)
        if loop.step == 1:
            loop.objective.weights |= {"relational_ts": 0, "relational_ss": 0}

    def after_step(self, loop):
        loop.log(val=loop.score(), norm=loop.learners["student"].projection.weight.grad.norm())

    def finish(self, loop):
        return {"seen": self.steps, "mean": [torch.tensor(self.steps).float().mean()]}

    def state_dict(self):
        return {"steps": np.array(self.steps) if self.as_array else self.steps}


def test_a_callback_logs_reports_and_resumes_with_its_state(recipe, tmp_path, monkeypatch):
    overrides = {
        "phases.distill": {"callbacks": {"count": {"type": Count}}, "losses": {"x": {"type": f"{PLUGINS}:Trouble"}}}
    }
    overrides["runtime.log_every"] = 100
    monkeypatch.setenv("TROUBLE", "SIGINT@1")
    with pytest.raises(Interrupted):
        run(recipe, tmp_path / "run", overrides)
    phase = run(recipe, tmp_path / "run", overrides)["phases"]["distill"]
    assert (phase["seen"], phase["mean"]) == ([0, 1, 2, 3], [1.5])
    assert [line["step"] for line in read_log(tmp_path / "run") if line.get("norm", 0) > 0] == [1, 2, 3, 4]
    assert read_log(tmp_path / "run")[-1]["loss"] == pytest.approx(read_log(tmp_path / "run")[-1]["absolute"])
    with pytest.raises(DistillkitError, match=r"state of the callback count holds a numpy\.ndarray"):
        run(recipe, tmp_path / "array", overrides | {"phases.distill.callbacks.count.as_array": True})


def test_a_callback_may_not_change_a_frozen_teacher(recipe, tmp_path):
    class Average(Callback):
        def after_step(self, loop):
            loop.networks["teacher"].projection.weight.data.lerp_(loop.networks["student"].projection.weight, 0.1)

    with pytest.raises(DistillkitError, match="changed a network that the phase distill does not train"):
        run(recipe, tmp_path, {"phases.distill.callbacks.mine.type": Average})


def test_a_pooling_with_a_learnt_query_is_scored(recipe, tmp_path):
    class Query(Pooling):
        def setup(self, channels):
            self.query, self.pool = nn.Parameter(torch.ones(1, 1, channels)), nn.MultiheadAttention(channels, 2)

        def forward(self, maps):
            tokens = maps.flatten(2).permute(2, 0, 1)
            return self.pool(self.query.expand(-1, len(maps), -1), tokens, tokens)[0][0]

    assert run(recipe, tmp_path, {"student.pool": Query})["cost"]["student"]["gflops"] > 0


class Quarters(Pooling):
    def forward(self, maps):
        return nn.functional.adaptive_avg_pool2d(maps, 2).flatten(1)


@pytest.mark.parametrize("dim", [16, "native"])
def test_a_copy_whose_pooling_holds_the_teachers_starts_as_the_teacher(recipe, tmp_path, dim):
    """On noise too, which is unlike anything that a fit to the training images could have seen."""
    save_encoder(teacher := encoder(size=64, pool="avg", dim=dim), tmp_path)
    models = Setup(load_recipe(recipe, {"teacher.weights": tmp_path, "student": {"size": 64, "pool": Quarters}})).models
    models.start(["student"], aligns=True)
    images = torch.rand(4, 3, 64, 64)
    assert (models.started["student"](images).embedding * teacher(images).embedding).sum(1).min() > 0.999


def test_a_resume_fills_a_buffer_in_place_where_it_fits():
    """A loss may hold a view of it."""
    module = nn.BatchNorm1d(2)
    view, state = module.running_mean[:1], module.state_dict() | {"running_mean": torch.ones(2), "new": torch.ones(3)}
    make_room(module, state)
    module.load_state_dict(state)
    assert view.item() == 1 and module.new.tolist() == [1, 1, 1]


def test_plugins_come_from_entry_points(recipe, tmp_path, monkeypatch):
    (tmp_path / "house_pool.py").write_text(docs_code("plugins.md", "class AttentionPool"))
    (info := tmp_path / "house_pool-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: house-pool\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[distillkit.poolings]\nattention = house_pool:AttentionPool\n")
    monkeypatch.syspath_prepend(tmp_path)
    run(recipe, tmp_path / "run", {"student.pool": "attention"})
    assert load_model(tmp_path / "run/student").encoder.pooling.heads == 4
