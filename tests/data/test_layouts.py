import shutil

import numpy as np
import pytest
from helpers import class_folders, flat_folder, picture, save
from scipy.io import savemat

from distillkit import DistillkitError
from distillkit.data.layouts import read_copies
from distillkit.data.readers import list_items
from distillkit.data.sampling import ClassSampler, ImageSampler
from distillkit.recipe.schema import Data
from distillkit.tasks.splits import load_splits


def labels(items):
    return {item.label for item in items}


def listed(layout, root):
    return [
        (i.key.removeprefix(f"{root}/"), i.label, i.split, i.role) for i in list_items(Data(layout=layout, root=root))
    ]


def test_splits_are_class_disjoint_and_follow_the_split_seed(photos):
    data = load_splits(Data(root=photos, val_fraction=0.3))
    sides = [labels(items) for items in (data.train, data.val.items, data.test.items)]
    assert [len(side) for side in sides] == [5, 2, 3] and len(set.union(*sides)) == 10
    assert labels(load_splits(Data(root=photos)).test.items) == sides[2]
    assert labels(load_splits(Data(root=photos, split_seed=1)).test.items) != sides[2]
    on_val = load_splits(Data(root=photos, score_on="val"))
    assert not labels(on_val.train + on_val.test.items) & sides[2]


def test_few_classes_get_validation_data(photos):
    assert len(labels(load_splits(Data(root=photos, val_below_classes=8)).val.items)) == 2
    assert load_splits(Data(root=photos, val_below_classes=7)).val is None
    assert load_splits(Data(root=photos, val_below_classes=8, val_fraction=0)).val is None


def test_split_folders_nested_classes_and_leaks(tmp_path):
    class_folders(tmp_path / "Train" / "fruit", classes=2)
    class_folders(tmp_path / "test", classes=2, first=5)
    shutil.copy(tmp_path / "test/class5/0.png", tmp_path / "Train/fruit/class0/leak.png")
    data = load_splits(Data(root=tmp_path))
    assert labels(data.train) == {"fruit/class0", "fruit/class1"}
    assert (len(data.train), len(data.test.items), data.in_train_and_test) == (10, 10, 1)


def test_a_class_may_be_called_train(tmp_path):
    class_folders(tmp_path, classes=3)
    (tmp_path / "class0").rename(tmp_path / "train")
    assert labels(list_items(Data(root=tmp_path))) == {"train", "class1", "class2"}


def test_loose_images_among_class_folders_are_ambiguous(tmp_path):
    flat_folder(class_folders(tmp_path), 1)
    with pytest.raises(DistillkitError, match=r"100\.png"):
        load_splits(Data(root=tmp_path))
    assert load_splits(Data(root=tmp_path, labelled=False)).task.name == "unlabelled"


def test_unreadable_images_are_left_out_up_to_a_limit(tmp_path):
    class_folders(tmp_path)
    (tmp_path / "class0/0.png").write_bytes(b"")
    data = load_splits(Data(root=tmp_path))
    assert list(data.unreadable) == [str(tmp_path / "class0/0.png")] and len(data.items) == 39
    (tmp_path / "class1/0.png").write_bytes(b"junk")
    with pytest.raises(DistillkitError, match="over 1% of the 40 images"):
        load_splits(Data(root=tmp_path))


CLEAN = "path,label,split,role\nsub/a.png,007,train,\nsub/é.png,NA,test,query\nsub/a b.png,7,test,gallery\n"


@pytest.fixture
def manifest(tmp_path):
    for name in ("a", "é", "a b"):
        save(picture(0), tmp_path / "sub" / f"{name}.png")
    return tmp_path / "manifest.csv"


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t").replace("\n", "\r"),
        "My photos,,,\n\n" + CLEAN.replace("path,label", " Path , LABEL").replace("\n", "\n,,,\n"),
        CLEAN.replace("/", "\\").replace("test", "Test").replace("é", "e\u0301"),
    ],
)
def test_manifests_as_people_save_them(manifest, text):
    manifest.write_bytes(text.encode())
    assert listed("manifest", manifest.parent) == [
        ("sub/a.png", "007", "train", None),
        ("sub/é.png", "NA", "test", "query"),
        ("sub/a b.png", "7", "test", "gallery"),
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("a b", "gone").encode(), "line 4: the image 'sub/gone.png' does not exist"),
        (CLEAN.replace("train", "trian").encode(), "line 2: .*did you mean 'train'"),
        (CLEAN.replace("007", "").encode(), "line 2: the label is empty"),
        (CLEAN.replace("NA", "N,A").encode(), "line 3: more cells"),
        (CLEAN.replace("path", "file").encode(), "no header line"),
        (CLEAN.replace("split", "splt").encode(), "'splt'.*'split'"),
        (CLEAN.encode("cp1252"), "CSV UTF-8"),
    ],
)
def test_a_bad_manifest_names_the_cause(manifest, content, message):
    manifest.write_bytes(content)
    with pytest.raises(DistillkitError, match=message):
        listed("manifest", manifest)


def test_labels_that_look_alike_are_one_class(manifest):
    manifest.write_text(CLEAN.replace("007", "a\u00a0é").replace("NA", "a  e\u0301"), encoding="utf-8")
    assert [row[1] for row in listed("manifest", manifest)[:2]] == ["a é", "a é"]


def test_cub_ignores_the_classification_split(tmp_path):
    (root := tmp_path / "CUB_200_2011").mkdir()
    (root / "images.txt").write_text("1 100.Pelican/a.jpg\n2 101.Pelican/b.jpg\n")
    (root / "image_class_labels.txt").write_text("1 100\n2 101\n")
    (root / "train_test_split.txt").write_text("1 0\n2 1\n")
    assert listed("cub", tmp_path) == [
        ("CUB_200_2011/images/100.Pelican/a.jpg", "100", "train", None),
        ("CUB_200_2011/images/101.Pelican/b.jpg", "101", "test", None),
    ]


def annotations(path, name_field, rows):
    path.parent.mkdir(exist_ok=True)
    fields = [("bbox_x1", "O"), ("class", "O"), (name_field, "O")]
    savemat(path, {"annotations": np.array([[(np.uint8(1), np.uint8(label), name) for name, label in rows]], fields)})


def test_cars196_in_both_layouts(tmp_path):
    annotations(tmp_path / "old/cars_annos.mat", "relative_im_path", [("car_ims/1.jpg", 98), ("car_ims/2.jpg", 99)])
    assert listed("cars196", tmp_path / "old") == [
        ("car_ims/1.jpg", "98", "train", None),
        ("car_ims/2.jpg", "99", "test", None),
    ]
    for folder in ("cars_train", "cars_test"):
        (tmp_path / "new" / folder).mkdir(parents=True)
    annotations(tmp_path / "new/devkit/cars_train_annos.mat", "fname", [("1.jpg", 196)])
    annotations(tmp_path / "new/cars_test_annos_withlabels.mat", "fname", [("1.jpg", 1)])
    shutil.copy(tmp_path / "old/cars_annos.mat", tmp_path / "new")  # a stray one, without its images
    assert listed("cars196", tmp_path / "new") == [
        ("cars_train/1.jpg", "196", "test", None),
        ("cars_test/1.jpg", "1", "train", None),
    ]


def test_sop(tmp_path):
    header = "image_id class_id super_class_id path\n"
    (tmp_path / "Ebay_train.txt").write_text(header + "1 1 1 bicycle_final/1_0.JPG\n")
    (tmp_path / "Ebay_test.txt").write_text(header + "2 11319 1 bicycle_final/2_0.JPG\n")
    assert listed("sop", tmp_path) == [
        ("bicycle_final/1_0.JPG", "1", "train", None),
        ("bicycle_final/2_0.JPG", "11319", "test", None),
    ]


def test_inshop(tmp_path):
    rows = [("img/a.jpg", "id_1", "train"), ("img/b.jpg", "id_2", "query"), ("img/c.jpg", "id_2", "gallery")]
    for number, (name, _, _) in enumerate([*rows, ("img/d.jpg", 0, 0)]):
        save(picture(number), tmp_path / "Img" / name)
    (tmp_path / "Eval").mkdir()
    lines = ["4", "image_name item_id evaluation_status", *("   ".join(row) for row in rows), "img/d.jpg id_3 gallery"]
    (tmp_path / "Eval/list_eval_partition.txt").write_text("\n".join(lines))
    data = load_splits(Data(layout="inshop", root=tmp_path))
    assert (len(data.train), len(data.test.queries), len(data.test.gallery), data.test.same_images) == (1, 1, 2, False)


def test_copies_merge_identical_originals_and_check_their_ground_truth(tmp_path):
    for first, folder in enumerate(("train", "references", "queries")):
        flat_folder(tmp_path / folder, 3, first=10 * first)
    shutil.copy(tmp_path / "train/0.png", tmp_path / "train/twin.png")
    shutil.copy(tmp_path / "references/10.png", tmp_path / "references/twin.png")
    truth = tmp_path / "ground_truth.csv"
    truth.write_text("query,reference,edits\n20.png,twin.png,crop+jpeg\n21.png,11.png,\n22.png,,grey\n")
    data = load_splits(Data(layout="copies", root=tmp_path))
    assert data.labels.tolist() == [0, 1, 2] and len(data.test.gallery) == 3
    assert [query.label for query in data.test.queries] == [
        data.test.gallery[0].label,
        data.test.gallery[1].label,
        None,
    ]
    assert data.test.queries[0].edits == ("crop", "jpeg")
    truth.write_text("query,reference\n20.png,10.png\n20.png,\n")
    with pytest.raises(DistillkitError, match=r"line 3: one line gives '20\.png' a reference, and another gives none"):
        read_copies(tmp_path)
    truth.write_text("query,reference\n20.png,10.png\n\n21.png,gone.png\n")
    with pytest.raises(DistillkitError, match=r"line 4: the reference 'gone\.png'"):
        load_splits(Data(layout="copies", root=tmp_path))


def test_the_demo_set():
    data = load_splits(Data(layout="demo"))
    assert len(labels(data.train)) > 50 < len(labels(data.test.items))
    assert not labels(data.train) & labels(data.test.items)


def test_samplers():
    drawn = np.concatenate([ImageSampler(10, 4, seed=1)(position) for position in range(5)])
    assert sorted(drawn[:10]) == sorted(drawn[10:]) == list(range(10)) and (drawn[:10] != drawn[10:]).any()
    classes = np.repeat(range(6), [1, 3, 4, 5, 6, 7])
    batches = [ClassSampler(classes, 12, 4, smallest=4, seed=1)(position) for position in range(20)]
    assert set(classes[np.concatenate(batches)]) == {2, 3, 4, 5}
    assert all(len(set(batch)) == 12 and set(np.bincount(classes[batch])) == {0, 4} for batch in batches)


def test_an_unknown_split_folder_is_not_taken_for_classes(tmp_path):
    for name in ("train", "eval"):
        class_folders(tmp_path / name, classes=3)
    with pytest.raises(DistillkitError, match="train folder beside eval"):
        load_splits(Data(root=tmp_path))


def test_identical_held_out_files_count_once(tmp_path):
    class_folders(tmp_path / "train"), class_folders(tmp_path / "val", 3, first=20)
    clean = load_splits(Data(root=class_folders(tmp_path / "test", 3, first=10).parent))
    for copy in ("test/class10/copy.png", "test/class11/copy.png", "val/class20/copy.png"):
        shutil.copy(tmp_path / "test/class10/0.png", tmp_path / copy)
    dataset = load_splits(Data(root=tmp_path))
    assert dataset.test == clean.test and dataset.val == clean.val and dataset.summary()["repeated"] == 3


def test_a_query_with_a_gallery_images_bytes_is_left_out(tmp_path):
    class_folders(tmp_path, 2)
    shutil.copy(tmp_path / "class0/1.png", tmp_path / "copy.png")
    rows = [f"class{c}/{n}.png,{c},test,{'gallery' if n else 'query'}" for c in range(2) for n in range(3)]
    (tmp_path / "manifest.csv").write_text("\n".join(["path,label,split,role", "copy.png,0,test,query", *rows]))
    dataset = load_splits(Data(layout="manifest", root=tmp_path))
    assert (len(dataset.test.queries), len(dataset.test.gallery)) == (2, 4)
    assert dataset.repeated == [str(tmp_path / "copy.png")]
