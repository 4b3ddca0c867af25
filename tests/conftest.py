import pytest
from helpers import AML, COPIES, class_folders, flat_folder, write_yaml
from hypothesis import settings

from distillkit import run
from distillkit.recipe import plugins

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DISTILLKIT_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def _nothing_trusted():
    """What one test gives from Python would stay trusted in the next."""
    plugins._given.clear()


@pytest.fixture
def cold_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("DISTILLKIT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    return class_folders(tmp_path_factory.mktemp("photos"), classes=10)


@pytest.fixture(scope="session")
def originals(tmp_path_factory):
    return flat_folder(tmp_path_factory.mktemp("originals"), 30)


@pytest.fixture(scope="session")
def recipe(tmp_path_factory, photos):
    return write_yaml(tmp_path_factory.mktemp("recipes") / "aml.yaml", AML | {"data": {"root": str(photos)}})


@pytest.fixture(scope="session")
def copies_recipe(tmp_path_factory, originals):
    data = COPIES["data"] | {"root": str(originals)}
    return write_yaml(tmp_path_factory.mktemp("recipes") / "copies.yaml", COPIES | {"data": data})


@pytest.fixture(scope="session")
def finished(tmp_path_factory, recipe, _own_cache):
    run(recipe, folder := tmp_path_factory.mktemp("finished"))
    return folder


@pytest.fixture(scope="session")
def finished_copies(tmp_path_factory, copies_recipe, _own_cache):
    run(
        copies_recipe,
        folder := tmp_path_factory.mktemp("finished"),
        {"student.whiten": 16, "student.whiten_stages": [2, 3], "student.whiten_pool": "gem", "student.background": 50},
    )
    return folder
