import pytest
from helpers import AML, PLUGINS, ROOT, write_yaml
from hypothesis import given
from hypothesis import strategies as st

from distillkit import DistillkitError
from distillkit.errors import RecipeError
from distillkit.experiments.setup import load_recipe
from distillkit.experiments.validation import resolve_recipe
from distillkit.recipe.layers import flatten_layers, override_layer, parse_overrides, recipe_layers, shipped_recipes
from distillkit.recipe.plugins import import_object, source_digest
from distillkit.recipe.suite import read_rows
from distillkit.recipe.text import parse_yaml, to_yaml

ANYWHERE = {"data.root": "photos"}


@pytest.mark.parametrize("name", shipped_recipes())
def test_a_shipped_recipe_is_valid_and_survives_being_resolved(name, tmp_path):
    recipe = load_recipe(name, ANYWHERE)
    assert load_recipe(write_yaml(tmp_path / "resolved.yaml", recipe.as_plain())) == recipe


@pytest.mark.parametrize("suite", sorted((ROOT / "benchmarks" / "suites").rglob("*.yaml")), ids=lambda path: path.stem)
def test_every_row_of_a_benchmark_suite_is_valid_and_different(suite):
    recipes = [resolve_recipe([*layers, override_layer(ANYWHERE)]) for layers in read_rows([suite]).layers.values()]
    assert len({recipe.model_dump_json() for recipe in recipes}) == len(recipes) > 1


def test_the_papers_settings():
    recipe = load_recipe("aml/sop", ANYWHERE)
    distill = recipe.phases["distill"]
    assert (recipe.teacher.size, recipe.student.size, recipe.phases["teacher"].batch) == (448, 224, 4000)
    assert (distill.batch, distill.views.count, distill.lr, distill.reuse) == (200, 8, 1.7579e-4, 1)
    assert list(distill.views.steps) == ["crop", "flip", "jitter", "mixup"]


def test_all_mistakes_are_listed_at_once(recipe):
    mistakes = {
        "phases.distill.bach": 3,
        "phases.distill.lr": "fast",
        "teacher.pool": "gemm",
        "teacher.backbone": "resnet_18",
        "phases.teacher.losses.triplet.margn": 1,
        "phases.distill.losses.absolut": {},
        "phases.distill.views.steps.flip.p": 2,
        "phases.distill.views.steps.some_of": {"steps": {"blurr": {}}},
    }
    with pytest.raises(RecipeError) as caught:
        load_recipe(recipe, mistakes)
    found = dict(problem.split(": ", 1) for problem in caught.value.problems)
    assert len(found) == len(mistakes)
    assert "did you mean 'batch'" in found["phases.distill.bach"]
    assert "did you mean 'gem'" in found["teacher.pool"]
    assert "did you mean 'resnet18'" in found["teacher.backbone"]
    assert "did you mean 'margin'" in found["phases.teacher.losses.triplet.margn"]
    assert "did you mean 'absolute'" in found["phases.distill.losses.absolut"]
    assert "did you mean 'blur'" in found["phases.distill.views.steps.some_of.steps.blurr"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"phases.teacher.reuse": 2}, "reuse needs a frozen teacher"),
        ({"phases.distill.views.count": 1}, "views.count must be at least 2"),
        ({"phases.teachr": None}, "none has this name"),
        ({"phases.distill.batch": True}, "valid integer"),
        ({"phases.distill.losses.absolute.weight": -1}, "from 0 up"),
        ({"phases.teacher.losses.absolute": {}}, r"learn: \[student\]"),
        ({"phases.teacher.learn": ["teacher", "student"]}, "name the network"),
        ({"phases.distill.losses.x.type": f"{PLUGINS}:Queu"}, "did you mean 'Queue'"),
        ({"phases.distill.losses.x.type": f"{PLUGINS}:own_teacher"}, "not a subclass"),
        ({"phases.distill.losses.x.type": "no_such_package.losses:X"}, "no module"),
        ({"phases.distill.losses.x": {"type": f"{PLUGINS}:Sharper", "powr": 1}}, "did you mean 'power'"),
        ({"phases.distill.losses.x.type": f"{PLUGINS}:Stages", "phases.distill.reuse": 2}, "reads its stages"),
        ({"phases.distill.losses.multi_head.soft1": 0.5}, "must sum to 1, not 1.3"),
        ({"phases.distill.losses.pml": {"loss": "NTXentLoss", "options": {"temprature": 1}}}, "'temperature'"),
        ({"phases.distill.views.steps.crop.area": [0.9, 0.1]}, "smaller value first"),
    ],
)
def test_a_mistake_is_named(recipe, overrides, message):
    with pytest.raises(RecipeError, match=message):
        load_recipe(recipe, overrides)


def test_paths_are_relative_to_where_they_were_written(tmp_path, monkeypatch):
    write_yaml(tmp_path / "a" / "base.yaml", AML | {"data": {"root": "..\\photos"}})
    child = write_yaml(tmp_path / "b" / "child.yaml", {"extends": "../a/base.yaml"})
    monkeypatch.chdir(tmp_path / "b")
    assert load_recipe(child).data.root == tmp_path / "photos"
    assert load_recipe(child, parse_overrides(["data.root=007"])).data.root == tmp_path / "b" / "007"


def test_a_key_clears_its_alternatives(recipe, finished):
    phase = load_recipe("aml/cub", ANYWHERE | {"phases.distill.steps": 5}).phases["distill"]
    assert (phase.steps, phase.epochs, phase.epoch_images) == (5, None, None)
    assert load_recipe(recipe, {"student.backbone": "resnet18"}).student.init is None
    teacher = load_recipe(recipe, {"teacher.weights": finished / "teacher"}).teacher
    assert (teacher.backbone, teacher.dim, teacher.size) == (None, None, None)


def test_a_brought_teacher_trains_only_on_request(recipe, copies_recipe, finished):
    brought = {"teacher.weights": finished / "teacher"}
    assert list(load_recipe(recipe, brought).phases) == ["distill"]
    assert list(load_recipe(recipe, brought | {"phases.teacher": None}).phases) == ["distill"]
    assert list(load_recipe(recipe, brought | {"teacher.retrain": True}).phases) == ["teacher", "distill"]
    assert load_recipe(copies_recipe, brought).phases["joint"].learn == ["student"]
    assert load_recipe(copies_recipe, brought | {"phases.joint.steps": 9}).phases["joint"].learn == ["student"]
    assert load_recipe(recipe, {"teacher.backbone": "hf-hub:timm/resnet18.a1_in1k"}).teacher.dim is None
    with pytest.raises(RecipeError, match=r"teacher\.retrain=true"):
        load_recipe(recipe, brought | {"phases.teacher.lr": 0.1})


def test_permission_to_retrain_does_not_pass_to_another_teacher(recipe, finished, tmp_path):
    parent = write_yaml(tmp_path / "parent.yaml", {"extends": str(recipe), "teacher": {"retrain": True}})
    assert list(load_recipe(parent, {"teacher.weights": finished / "teacher"}).phases) == ["distill"]


def test_before_inserts_a_phase(recipe):
    warm = {"before": "distill", "learn": ["student"], "losses": {"absolute": {}}, "steps": 1}
    assert list(load_recipe(recipe, {"phases.warm": warm}).phases) == ["teacher", "warm", "distill"]


def test_yaml_as_people_write_it():
    text = b"\xef\xbb\xbflr: 1e-4\r\nname: no\r\n"
    assert (
        parse_yaml(text, "x")
        == parse_yaml(text.decode("utf-8-sig").encode("utf-16"), "x")
        == {"lr": 1e-4, "name": "no"}
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 1\nseed: 2\n", 'line 2: found duplicate key "seed"'),
        ('data: {root: "C:\\photos"}', "Windows path"),
        ("a: " + "[" * 5000 + "]" * 5000, "nested more than"),
        ("a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12)), "aliases"),
        ("a: &a [*a]", "aliases"),
        (f"a: &a {'x' * 100_000}\nseed: [{'*a, ' * 30_000}]", "aliases"),
        (
            "a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [{f'*a{n}, ' * 9}]}}\n" for n in range(12)),
            "aliases",
        ),
        ("#" * 300_000, "too large"),
        ("extends: recipe.yaml", "circle"),
        ("- a list", "key: value"),
        ("a: !!python/object/apply:os.getcwd []", "constructor"),
    ],
    ids=range(11),
)
def test_a_bad_file_is_refused(tmp_path, text, message):
    (tmp_path / "recipe.yaml").write_text(text)
    with pytest.raises(DistillkitError, match=message):
        recipe_layers(tmp_path / "recipe.yaml")


leaves = (
    st.none() | st.booleans() | st.integers(-2, 300) | st.floats(allow_nan=False) | st.text("abno01e-. :", max_size=6)
)
values = st.recursive(
    leaves, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("abc", min_size=1), inner, max_size=3)
)


def keys_of(value, prefix=""):
    for key, item in value.items() if isinstance(value, dict) else ():
        yield prefix + key
        yield from keys_of(item, f"{prefix}{key}.")


@given(values)
def test_yaml_round_trips(value):
    assert parse_yaml(to_yaml({"key": value}), "x") == {"key": value}


@given(st.sampled_from([*keys_of(AML), "teacher.weights", "phases.distill.before", "data.root"]), values)
def test_any_override_gives_a_recipe_or_a_message(key, value):
    layers = [AML | {"data": {"root": "x"}}, override_layer({key: value})]
    before = to_yaml(layers)
    try:
        resolved = resolve_recipe(layers).as_plain()
    except DistillkitError as error:
        assert key.rpartition(".")[2] in str(error) or key.partition(".")[0] in str(error)
    else:
        assert flatten_layers([resolved]) == resolved
    assert to_yaml(layers) == before


def test_a_root_replaces_the_demo_images():
    assert load_recipe("quickstart", ANYWHERE).data.layout == "folders"


def test_naming_every_view_step_sets_their_order(recipe):
    order = ["crop", "rotate", "flip", "jitter", "mixup"]
    changed = load_recipe(recipe, {"phases.distill.views.steps": {name: {} for name in order}})
    assert list(changed.phases["distill"].views.steps) == order


def test_new_weights_for_an_own_model_keep_its_settings(recipe, finished, tmp_path):
    own = {"weights": str(finished / "teacher/model.safetensors"), "size": 64, "pool": "max"}
    mine = write_yaml(tmp_path / "mine.yaml", {"extends": str(recipe), "teacher": own})
    teacher = load_recipe(mine, {"teacher.weights": finished / "student/model.safetensors"}).teacher
    assert (teacher.size, teacher.pool, teacher.dim) == (64, "max", None)


def test_a_plugins_identity_covers_the_files_that_it_imports(tmp_path):
    (tmp_path / "mine.py").write_text("def make():\n    import beside_mine\n")
    digests = set()
    for text in ("x = 1", "x = 2"):
        (tmp_path / "beside_mine.py").write_text(text)
        digests.add(source_digest(import_object(f"{tmp_path}/mine.py:make")))
    assert len(digests) == 2


def test_a_misspelt_phase_gets_a_hint(recipe):
    with pytest.raises(DistillkitError, match=r"phases\.distil: this starts a new phase; did you mean 'distill'"):
        load_recipe(recipe, {"phases.distil.lr": 1e-4})


def test_the_recommended_recipe_has_the_papers_teacher_and_student_size():
    ours, theirs = (load_recipe(name, {"data.root": "."}) for name in ("best/asymmetric-small", "aml/small"))
    assert (ours.teacher.backbone, ours.teacher.size) == (theirs.teacher.backbone, theirs.teacher.size)
    assert ours.student.size == theirs.student.size
    assert list(ours.phases) == list(theirs.phases)
