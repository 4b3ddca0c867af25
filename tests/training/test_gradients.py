import gc
import weakref

import numpy as np
import pytest
import torch
from helpers import PLUGINS, encoder, loop_of

from distillkit.training.optimiser import one_cycle

MIXED = {"phases.distill.losses.queue.type": f"{PLUGINS}:Queue", "phases.distill.losses.maps.type": f"{PLUGINS}:Stages"}


def loop_for(recipe, phase, **overrides):
    networks = {"teacher": encoder(size=48, pool="gem", dim=16), "student": encoder(size=32, pool="avg", dim=16)}
    return loop_of(recipe, phase, networks, overrides)


def gradient_of(loop):
    grads = [p.grad.to_dense() if p.grad is not None else torch.zeros_like(p) for p in loop.gradients.parameters]
    return torch.cat([grad.flatten().cpu() for grad in grads])


def computed(loop):
    torch.manual_seed(0)
    terms, _ = loop.gradients.set_for(loop.batches.load(0), 0)
    return terms["loss"].item(), gradient_of(loop)


def plain(loop):
    """The whole batch in one piece, one graph and one backward pass, with the unfolded teacher."""
    batch, outputs = loop.batches.load(0), {}
    for role, network in loop.networks.items():
        with torch.set_grad_enabled(role in loop.learners):
            output = network(batch.render(role, batch.rows, network.spec.preprocessing), stages=True)
        outputs[role] = output.apply(lambda tensor: tensor.unflatten(0, (len(batch.ids), -1)))
    torch.manual_seed(0)
    total, _ = loop.objective.evaluate(list(loop.objective.losses), loop.gradients._step(outputs, batch, batch.rows, 0))
    total.backward()
    return total.item(), gradient_of(loop)


def assert_close(found, expected, tolerance):
    assert found[0] == pytest.approx(expected[0], rel=tolerance)
    assert (found[1] - expected[1]).norm() < tolerance * expected[1].norm()


@pytest.mark.parametrize("piece", [None, 1, 2])
@pytest.mark.parametrize("case", ["per image", "triplet", "mixed", "multi-head"])
def test_a_cut_up_batch_gives_the_whole_batchs_gradient(recipe, copies_recipe, case, piece):
    source, phase, overrides = {
        "per image": (recipe, "distill", {}),
        "triplet": (recipe, "teacher", {}),
        "mixed": (recipe, "distill", MIXED),
        "multi-head": (copies_recipe, "joint", {}),
    }[case]
    found = computed(loop_for(source, phase, **overrides, **{"runtime.piece": piece}))
    assert_close(found, plain(loop_for(source, phase, **overrides)), 1e-4)


def test_images_beyond_the_decoding_budget_give_the_same_gradient(recipe, monkeypatch):
    expected = computed(loop_for(recipe, "distill"))
    monkeypatch.setattr("distillkit.training.batches.DECODED_BYTES", 30_000)
    assert len(loop_for(recipe, "distill").batches.load(0).sources) == 2
    assert_close(computed(loop_for(recipe, "distill")), expected, 1e-6)


def test_bf16_stays_near_fp32(recipe):
    assert_close(
        computed(loop_for(recipe, "distill", **{"runtime.precision": "bf16"})), plain(loop_for(recipe, "distill")), 0.1
    )


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize(("precision", "compiled"), [("fp32", False), ("bf16", False), ("bf16", True)])
def test_cuda_gives_the_cpus_gradient(recipe, precision, compiled):
    runtime = {"runtime": {"device": "cuda", "precision": precision, "compile": compiled, "piece": 2}}
    assert_close(computed(loop_for(recipe, "distill", **runtime)), plain(loop_for(recipe, "distill")), 0.1)


def test_running_out_of_memory_shrinks_the_micro_batches(recipe, monkeypatch):
    overrides = MIXED | {"phases.distill.losses.trouble.type": f"{PLUGINS}:Trouble"}
    expected = computed(loop_for(recipe, "distill", **overrides))
    monkeypatch.setenv("TROUBLE", "memory@0")
    assert_close(computed(loop := loop_for(recipe, "distill", **overrides)), expected, 1e-4)
    assert loop.gradients.micro_batch <= 2


def test_a_frozen_teacher_and_all_statistics_stay_put(recipe):
    loop = loop_for(recipe, "distill")
    teacher, student = loop.networks["teacher"], loop.networks["student"]
    before, norm = teacher.fingerprint(), {k: v.clone() for k, v in student.backbone.bn1.state_dict().items()}
    list(loop.run())
    assert teacher.fingerprint() == before and all(parameter.grad is None for parameter in teacher.parameters())
    moved = {key for key, value in student.backbone.bn1.state_dict().items() if not torch.equal(value, norm[key])}
    assert moved == {"weight", "bias"}


def test_muon_moves_all_directions_alike_and_spares_a_frozen_stage(recipe):
    settings = {"optimizer": "muon", "freeze_stages": [4], "steps": 1, "warmup": 0, "lr": 0.01}
    loop = loop_for(recipe, "distill", **{"phases.distill": settings})
    before = {name: weight.clone() for name, weight in loop.networks["student"].backbone.named_parameters()}
    list(loop.run())
    moves = {name: weight - before[name] for name, weight in loop.networks["student"].backbone.named_parameters()}
    still = {name for name, move in moves.items() if not move.any()}
    assert still == {name for name, move in moves.items() if name.startswith("layer4") and move.ndim == 4}
    strengths = torch.linalg.svdvals(moves["layer1.0.conv1.weight"].flatten(1))
    assert strengths[8] > 0.6 * strengths[0]
    assert moves["layer1.0.conv1.weight"].square().mean().sqrt().item() == pytest.approx(0.2 * 0.01, rel=0.5)


def test_the_update_is_plain_adamw(recipe):
    loop = loop_for(recipe, "distill", **{"phases.distill.weight_decay": 0.5})
    computed(loop)
    twins = {p: p.detach().clone() for p in loop.gradients.parameters}
    for parameter, twin in twins.items():
        twin.grad = parameter.grad.clone()
    loop.optimiser.step(1)
    torch.optim.AdamW(twins.values(), lr=1e-3, weight_decay=0.5).step()
    torch.testing.assert_close(list(twins), list(twins.values()))


def test_uncoupled_views_differ(recipe):
    views = loop_for(recipe, "distill", **{"phases.distill.views.coupled": False}).batches.load(0).draws
    assert not np.allclose(views["teacher"]["crop"]["box"], views["student"]["crop"]["box"])


def test_the_schedule_is_torchs_one_cycle():
    optimiser = torch.optim.SGD([torch.zeros(1, requires_grad=True)], momentum=0.9)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 1, 1000, div_factor=10)
    for step in range(1000):
        assert one_cycle(step, 1000, 0.3) == pytest.approx(schedule.get_last_lr()[0], abs=0.005)
        optimiser.step(), schedule.step()


def test_the_teachers_shallow_classifiers_learn_and_no_feature_head_collapses(copies_recipe):
    mild = {"count": 2, "steps": {"crop": {"area": [0.7, 1]}, "some_of": None}}
    loop = loop_for(copies_recipe, "joint", **{"phases.joint": {"steps": 120, "batch": 8, "views": mild}})
    loss = loop.objective.losses["multi_head"]
    for head in loss.teacher_heads:  # their informed start would beat chance without any training
        torch.nn.init.normal_(head.rows, std=head.rows.shape[1] ** -0.5)
    list(loop.run())
    batches = [loop.batches.load(step) for step in range(3)]
    labels = torch.tensor(np.concatenate([batch.ids for batch in batches])).repeat_interleave(2)
    for role, heads in (("teacher", loss.teacher_heads), ("student", loss.student_heads)):
        network = loop.networks[role]
        images = torch.cat([batch.render(role, batch.rows, network.spec.preprocessing) for batch in batches])
        logits, stage3 = loss.read(network(images, True).apply(lambda x: x[:, None]), heads, torch.arange(loss.classes))
        features = getattr(loss, f"{role}_feature_head")(stage3)[:, 0]
        assert torch.pdist(features).mean() > 0.3
        if role == "teacher":
            assert all((shallow.argmax(1) == labels).float().mean() > 5 / loss.classes for shallow in logits[:2])


def test_under_bf16_the_teacher_is_folded_and_losses_get_fp32(recipe):
    loop = loop_for(recipe, "distill", **{"runtime.precision": "bf16"})
    output = loop.teacher.with_stages(torch.rand(2, 3, 48, 48))
    assert not isinstance(loop.teacher._folded.backbone.layer1[0].bn1, torch.nn.BatchNorm2d)
    assert output.maps[0].dtype == torch.bfloat16 and output.stages[0].dtype == output.raw.dtype == torch.float32


def test_a_finished_phase_frees_its_networks(recipe):
    list((loop := loop_for(recipe, "distill")).run())
    weight = weakref.ref(loop.networks["student"].backbone.conv1[0].weight)
    del loop
    gc.collect()
    assert weight() is None
