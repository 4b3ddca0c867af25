import json
import shutil

import numpy as np
import onnx
import pytest
from helpers import cli, docs_code, encoder, picture, python

from distillkit import DistillkitError, Index, export, index, load_model
from distillkit.evaluation.neighbours import cosines
from distillkit.models.onnx_model import OnnxModel, open_session, run_each
from distillkit.models.quantisation import to_faithful_int8, to_int8
from distillkit.models.saved import save_encoder


@pytest.fixture(scope="module")
def exported(finished, tmp_path_factory):
    export(finished / "student", path := tmp_path_factory.mktemp("export") / "student.onnx")
    return path


def test_the_export_is_the_model(finished, exported):
    ours, theirs, images = load_model(exported), load_model(finished / "student"), [picture(n) for n in range(7)]
    np.testing.assert_allclose(ours.embed(images), theirs.embed(images), atol=1e-4)
    assert ours.spec == theirs.spec and b"site-packages" not in exported.read_bytes()
    assert "--overwrite" in cli("export", finished / "student", "--out", exported).stderr


def test_a_graph_that_differs_is_not_written(finished, tmp_path, monkeypatch):
    original = OnnxModel.embed_pixels
    monkeypatch.setattr(OnnxModel, "embed_pixels", lambda *given: original(*given) + 0.02)
    with pytest.raises(DistillkitError, match="differs from torch"):
        export(finished / "student", tmp_path / "a.onnx")
    assert not list(tmp_path.iterdir())


def test_an_onnx_search_never_imports_torch(finished, exported, originals, tmp_path):
    index(finished / "teacher", originals, tmp_path)
    query = originals / "101.png"
    result = python("-X", "importtime", "-m", "distillkit", "search", tmp_path, query, "--model", exported, "--json")
    assert (
        len(json.loads(result.stdout)["matches"]) == 5
        and " torch\n" not in result.stderr
        and " faiss\n" in result.stderr
    )


def test_the_docs_query_needs_only_onnxruntime_and_pillow(exported, tmp_path):
    shutil.copy(exported, tmp_path)
    picture(5, size=(90, 61)).save(tmp_path / "query.jpg")
    script = docs_code("search.md", "import onnxruntime") + "\nprint(embedding.tolist())"
    assert "import distillkit" not in script
    found = json.loads(python("-c", script, cwd=tmp_path).stdout)
    assert found @ load_model(exported).embed(tmp_path / "query.jpg")[0] > 0.999


def test_int8_reports_the_change_in_score(finished, originals, tmp_path):
    facts = export(finished / "student", tmp_path / "a.onnx", int8=True)
    assert facts["map_fp32"] == json.loads((finished / "metrics.json").read_text())["retrieval"]["asymmetric"]["map"]
    assert 0.95 < facts["int8_cosine"] < 1 and abs(facts["map_change"]) < 0.1
    alone = shutil.copytree(finished / "student", tmp_path / "alone")
    with pytest.raises(DistillkitError, match="--images"):
        export(alone, tmp_path / "b.onnx", int8=True)
    assert export(alone, tmp_path / "b.onnx", int8=True, images=originals)["agreement_at_10_with_fp32"] > 0.9


def test_whitening_and_score_normalisation_survive_the_export(finished_copies, originals, tmp_path):
    export(finished_copies / "student", tmp_path / "a.onnx")
    index(finished_copies / "student", originals, tmp_path / "index")
    query = picture(101, size=(40, 40))
    ours, theirs = (
        Index(tmp_path / "index", model).search(query, verify=False)[0]["matches"]
        for model in (tmp_path / "a.onnx", None)
    )
    assert [match["score"] for match in ours] == pytest.approx([match["score"] for match in theirs], abs=1e-3)
    model = load_model(tmp_path / "a.onnx")
    assert ours[0]["score"] < model.embed(query)[0] @ model.embed(ours[0]["path"])[0] - 0.05


def chain_with_an_outlier(layers=6, width=16):
    """Linear layers. One channel is made huge before the fourth, whose int8 input then loses all the others."""
    rng, nodes, weights = np.random.default_rng(0), [], []
    for layer in range(layers):
        weight = np.linalg.qr(rng.normal(size=(width, width)))[0].astype(np.float32)
        weight[:, 0] *= 1000 if layer == 2 else 1
        weight[0] /= 1000 if layer == 3 else 1
        weights.append(onnx.numpy_helper.from_array(weight, f"w{layer}"))
        source, target = f"x{layer}" if layer else "pixels", f"x{layer + 1}"
        nodes.append(onnx.helper.make_node("MatMul", [source, f"w{layer}"], [target], f"layer{layer}"))
    ends = [[onnx.helper.make_tensor_value_info(name, 1, ["batch", width])] for name in ("pixels", target)]
    graph = onnx.helper.make_graph(nodes, "chain", *ends, weights)
    return onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 18)], ir_version=9)


def test_only_the_sensitive_layer_stays_in_float():
    graph, rows = chain_with_an_outlier(), np.random.default_rng(1).normal(size=(60, 16)).astype(np.float32)
    faithful, share = to_faithful_int8(graph, rows[:48])
    models = graph.SerializeToString(), to_int8(graph, (), True), faithful
    exact, plain, mixed = (run_each(open_session(model), rows[48:]) for model in models)
    assert cosines(plain, exact).mean() < 0.9 and cosines(mixed, exact).mean() > 0.99
    assert [node.name for node in onnx.load_from_string(faithful).graph.node if node.op_type == "MatMul"] == ["layer3"]
    assert share == pytest.approx(5 / 6)


def test_a_transformers_int8_embedding_does_not_depend_on_its_batch(originals, tmp_path):
    save_encoder(encoder("test_vit"), tmp_path / "model")
    facts = export(tmp_path / "model", tmp_path / "a.onnx", int8=True, images=originals)
    assert facts["int8_cosine"] > 0.99 and facts["int8_share"] > 0.5 and facts["latency_ms"] > 0
    model, images = load_model(tmp_path / "a.onnx"), [picture(n) for n in range(5)]
    assert np.array_equal(model.embed(images)[0], model.embed(images[0])[0])
