"""Each loss against a float64 loop written from its formula."""

from itertools import combinations, permutations, product
from math import exp, log, sqrt
from statistics import fmean

import numpy as np
import pytest
import torch
from helpers import context_of, random_output, step_of
from pytorch_metric_learning import losses as pml
from pytorch_metric_learning import miners

from distillkit import losses

LABELS = [0, 0, 1, 2]


@pytest.fixture
def step():
    torch.manual_seed(0)
    return step_of(random_output(), random_output(), LABELS)


def arrays(step, flat=False):
    pair = [output.embedding.detach().numpy() for output in (step.student, step.teacher)]
    return [array.reshape(-1, array.shape[-1]) for array in pair] if flat else pair


def value(loss, step):
    loss.setup(context_of())
    result = loss.double()(step)
    return {name: term.item() for name, term in result.items()} if isinstance(result, dict) else result.item()


def softmax(values, temperature=1):
    return [exp(v / temperature) / sum(exp(w / temperature) for w in values) for v in values]


def kl(wanted, found):
    return sum(p * log(p / q) for p, q in zip(wanted, found))


def test_the_aml_terms(step):
    s, t = arrays(step)
    pairs = [(i, y, z) for i in range(4) for y, z in permutations(range(3), 2)]
    assert value(losses.Absolute(), step) == pytest.approx(
        fmean((1 - t[i, z] @ s[i, z]) ** 2 for i, z in np.ndindex(4, 3))
    )
    assert value(losses.RelationalTS(), step) == pytest.approx(
        fmean((t[i, y] @ t[i, z] - t[i, y] @ s[i, z]) ** 2 for i, y, z in pairs)
    )
    assert value(losses.RelationalSS(), step) == pytest.approx(
        fmean((t[i, y] @ t[i, z] - s[i, y] @ s[i, z]) ** 2 for i, y, z in pairs)
    )


def test_triplet(step):
    (s, _), labels, loss = arrays(step, flat=True), np.repeat(LABELS, 3), losses.Triplet(margin=0.3)
    squared = np.square(s[:, None] - s).sum(-1)
    torch.manual_seed(1)
    positives, negatives, _ = loss.sample(torch.tensor(squared), torch.tensor(labels), 6)
    triplets = [(a, int(p), int(n)) for a in range(12) for p, n in zip(positives[a], negatives[a])]
    assert len(triplets) == 48 and all(a != p and labels[a] == labels[p] != labels[n] for a, p, n in triplets)
    torch.manual_seed(1)
    assert loss(step).item() == pytest.approx(
        fmean(max(0, squared[a, p] - squared[a, n] + 0.3) for a, p, n in triplets)
    )


def test_negatives_are_drawn_against_the_density_of_distances():
    distances, dim = [0.1, 0.3, 0.8, 1.2], 8
    inverse = [1 / (d ** (dim - 2) * (1 - d * d / 4) ** ((dim - 3) / 2)) for d in (0.5, 0.8, 1.2)]
    same_class = torch.tensor([[True, False, False, False]])
    weights = losses.Triplet().negative_weights(torch.tensor([distances]).square(), same_class, dim)
    assert weights[0].tolist() == pytest.approx([0, *(w / sum(inverse) for w in inverse)], rel=1e-5)


def test_triplet_without_a_pair_is_zero():
    assert losses.Triplet()(step_of(random_output(views=1), random_output(views=1), [0, 1, 2, 3])) == 0


def neighbour_similarities(loss, step):
    for s, t in zip(*arrays(step, flat=True)):
        neighbours = [t, *sorted(loss.stored.numpy(), key=lambda row: -row @ t)[: loss.k - 1]]
        yield [t @ row for row in neighbours], [s @ row for row in neighbours]


def test_contextual(step):
    found = value(loss := losses.Contextual(k=5, teacher_temperature=0.1, student_temperature=0.5), step)
    assert found == pytest.approx(
        fmean(kl(softmax(t, 0.1), softmax(s, 0.5)) for t, s in neighbour_similarities(loss, step))
    )


def test_recent_contextual_remembers_the_teachers_last_views(step):
    loss = losses.RecentContextual(k=15, teacher_temperature=0.1, student_temperature=0.5)
    assert value(loss, step) == 0
    for _ in range(2):
        loss.after_step(earlier := step_of(random_output(), random_output().apply(torch.Tensor.detach)))
    assert len(loss.stored) == 14 and torch.equal(loss.stored[:12], earlier.teacher.embedding.flatten(0, 1))
    expected = fmean(kl(softmax(t, 0.1), softmax(s, 0.5)) for t, s in neighbour_similarities(loss, step))
    assert loss(step).item() == pytest.approx(expected)


def test_d3still(step):
    found = value(loss := losses.D3still(k=5), step)
    expected = {"feature": [], "inconsistent": [], "consistent": []}
    for t, s in neighbour_similarities(loss, step):
        sums = {True: 0, False: 0}
        for i, j in permutations(range(1, 5), 2):
            sums[(s[i] - s[j]) * (t[i] - t[j]) < 0] += ((s[i] - s[j] - t[i] + t[j]) / (0.1 + abs(t[i] - t[j]))) ** 2
        expected["feature"].append((s[0] - t[0]) ** 2)
        expected["inconsistent"].append(5 * sqrt(sums[True]) / 4)
        expected["consistent"].append(sqrt(sums[False]) / 4)
    expected["feature"] = [100 * sqrt(sum(expected["feature"])) / 12]
    assert found == pytest.approx({name: fmean(values) for name, values in expected.items()})


def test_rkd(step, monkeypatch):
    monkeypatch.setattr(losses.relations, "ANGLES_AT_ONCE", 5 * 144)

    def huber(errors):
        return fmean(e * e / 2 if abs(e) < 1 else abs(e) - 0.5 for e in errors)

    def distances(x):
        lengths = np.array([np.linalg.norm(a - b) for a, b in combinations(x, 2)])
        return lengths / lengths.mean()

    def angles(x):
        unit = {(i, j): (x[j] - x[i]) / (np.linalg.norm(x[j] - x[i]) or 1) for i, j in np.ndindex(12, 12)}
        return np.array([unit[i, j] @ unit[i, k] for i, j, k in product(range(12), repeat=3)])

    s, t = arrays(step, flat=True)
    expected = {"distance": 25 * huber(distances(s) - distances(t)), "angle": 50 * huber(angles(s) - angles(t))}
    assert value(losses.RKD(), step) == pytest.approx(expected)


def test_pkt(step):
    s, t = ([[(a @ b + 1) / sum(a @ c + 1 for c in x) for b in x] for a in x] for x in arrays(step, flat=True))
    assert value(losses.PKT(), step) == pytest.approx(fmean(map(kl, t, s)))


def test_infonce(step):
    s, _ = arrays(step, flat=True)
    others = {i: [j for j in range(12) if j // 3 != i // 3] for i in range(12)}
    copies = [(i, j) for i, j in permutations(range(12), 2) if i // 3 == j // 3]
    contrast = fmean(-log(softmax([s[i] @ s[k] for k in (j, *others[i])], 0.2)[0]) for i, j in copies)
    entropy = fmean(-log(min(np.linalg.norm(s[i] - s[j]) for j in others[i])) for i in range(12))
    assert value(losses.InfoNCE(0.2, 10), step) == pytest.approx({"contrast": contrast, "entropy": 10 * entropy})


def logits(head, features):
    rows, centre = head.rows.detach().numpy(), head.centre.numpy()
    features = features.reshape(12, -1) - centre
    return [[head.scale * x @ row / np.linalg.norm(x) / np.linalg.norm(row) for row in rows] for x in features]


def hard(rows, handicap=0):
    return fmean(
        -log(softmax(row - handicap * np.eye(4)[label])[label]) for row, label in zip(rows, np.repeat(LABELS, 3))
    )


def soft(student, teacher, temperature):
    pairs = [zip(softmax(t, temperature), softmax(s, temperature)) for s, t in zip(student, teacher)]
    return temperature**2 * fmean(-sum(p * log(q) for p, q in row) for row in pairs)


def test_classify_and_logits(step):
    s, t = arrays(step)
    assert value(loss := losses.Classify(), step) == pytest.approx(hard(logits(loss.classifier, s)))
    assert value(loss := losses.Classify(margin=0.2), step) == pytest.approx(hard(logits(loss.classifier, s), 20 * 0.2))
    found = value(loss := losses.Logits(temperature=3), step)
    student, teacher = logits(loss.student_head, s), logits(loss.teacher_head, t)
    assert found == pytest.approx({"soft": soft(student, teacher, 3), "teacher": hard(teacher)})


def test_a_classifier_starts_from_each_classs_features():
    (loss := losses.Classify()).setup(context := context_of())
    means = torch.cat([part[0] for part in context.student.features()]).view(3, 4, 6).mean(0)
    torch.testing.assert_close(loss.classifier.rows.detach(), torch.nn.functional.normalize(means))


def test_many_classes_are_sampled_around_the_batchs_own(step):
    loss = losses.Classify(max_classes=20)
    loss.setup(context_of(images=5000, classes=5000))
    classes, targets = loss.sample_classes(step)
    assert 20 <= len(classes) <= 23 and classes[targets].tolist() == np.repeat(LABELS, 3).tolist()
    loss.double()(step).backward()
    assert loss.classifier.rows.grad.coalesce().indices()[0].tolist() == classes.tolist()


@pytest.fixture
def multi_head():
    torch.manual_seed(0)
    channels = (3, 4, 5, 6)
    loss = losses.MultiHead(0.1, 0.15, 0.2, 0.25, 0.3, temperature=3, feature_dim=4, margin=0.1)
    loss.setup(context_of(channels=channels))
    outputs = random_output(channels=channels), random_output(channels=channels)
    return loss.double(), step_of(*outputs, LABELS, ("student", "teacher"))


def test_the_multi_head_terms(multi_head):
    loss, step = multi_head
    s, t = ([m.detach().numpy().mean((3, 4)) for m in out.stages[:3]] for out in (step.student, step.teacher))
    student = [logits(head, x) for head, x in zip(loss.student_heads, (s[0], s[1], arrays(step)[0]))]
    teacher = [logits(head, x) for head, x in zip(loss.teacher_heads, (t[0], t[1], arrays(step)[1]))]
    weight, bias = (p.detach().numpy() for p in loss.student_features.parameters())
    distances = []
    for ours, theirs in zip(s[2].reshape(12, 5), t[2].reshape(12, 5)):
        target = loss.teacher_features.numpy() @ (theirs - loss.teacher_centre.numpy())
        distances.append(np.linalg.norm(weight @ ours / np.linalg.norm(ours) + bias - target / np.linalg.norm(target)))
    assert {name: term.item() for name, term in loss(step).items()} == pytest.approx(
        {
            "soft1": 0.1 * soft(student[0], teacher[0], 3),
            "soft2": 0.15 * soft(student[1], teacher[1], 3),
            "distance3": 0.2 * fmean(distances),
            "hard_teacher": 0.25 * sum(hard(rows, 2) for rows in teacher),
            "hard_student": 0.3 * hard(student[2], 2),  # the margin, times the scale
        }
    )


@pytest.mark.parametrize(
    ("term", "reached"),
    [
        ("soft1", {"student stage 1", "student_heads.0.rows"}),
        ("soft2", {"student stage 2", "student_heads.1.rows"}),
        ("distance3", {"student stage 3", "student_features.weight", "student_features.bias"}),
        (
            "hard_teacher",
            {"teacher stage 1", "teacher stage 2", "teacher", *(f"teacher_heads.{n}.rows" for n in range(3))},
        ),
        ("hard_student", {"student", "student_heads.2.rows"}),
    ],
)
def test_where_each_multi_head_term_sends_gradient(multi_head, term, reached):
    loss, step = multi_head
    leaves = dict(loss.named_parameters())
    for role, output in step.networks.items():
        leaves |= {role: output.raw} | {f"{role} stage {n}": stage for n, stage in enumerate(output.stages, 1)}
    loss(step)[term].backward()
    assert {name for name, leaf in leaves.items() if leaf.grad is not None} == reached


def test_the_metric_learning_adapter(step):
    rows, labels = step.student.embedding.flatten(0, 1), torch.tensor(LABELS).repeat_interleave(3)
    expected = pml.MultiSimilarityLoss(alpha=3)(rows, labels, miners.MultiSimilarityMiner(epsilon=0.2)(rows, labels))
    loss = losses.MetricLearning("MultiSimilarityLoss", {"alpha": 3}, "MultiSimilarityMiner", {"epsilon": 0.2})
    assert value(loss, step) == pytest.approx(expected.item())
    assert value(arcface := losses.MetricLearning("ArcFaceLoss"), step) > 0
    assert [parameter.shape for parameter in arcface.parameters()] == [(6, 4)]
