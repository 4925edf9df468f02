"""Classification of directories as wrappers, splits and classes."""

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from skdd.datasets import folder_splits, list_image_folder


def create_files(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def list_stems(root, **options):
    paths, y = list_image_folder(root, **options)
    return [path.stem for path in paths], y if y is None else y.tolist()


@given(
    pattern=st.sampled_from(
        [
            "{split}/{label}/{name}",
            "{split}/{split}/{label}/{name}",
            "unzipped/train_test/{split}/{label}/deeper/{name}",
            "{label}/{split}/{name}",
        ]
    ),
    affix=st.sampled_from(["{}", "seg_{}", "{}2017", "01 {} set", "{}data", "Fruit-{}.v2"]),
    case=st.sampled_from([str.lower, str.upper, str.title]),
    words=st.tuples(st.sampled_from(["train", "training"]), st.sampled_from(["val", "valid", "validation", "dev"])),
    labels=st.sampled_from([["cat", "dog"], ["car", "train"], ["contest", "valley"]]),
)
def test_splits_are_detected_above_or_within_the_classes(pattern, affix, case, words, labels, tmp_path_factory):
    root, samples = tmp_path_factory.mktemp("photos"), [(word, label) for word in words for label in labels]
    for index, (word, label) in enumerate(samples):
        create_files(root, pattern.format(split=affix.format(case(word)), label=label, name=f"{index}.png"))
    assert folder_splits(root) == {"train", "val"}
    assert list_stems(root, split="train") == (["0", "1"], labels)
    assert list_stems(root, split="val") == (["2", "3"], labels)
    for split in (None, "test"):
        with pytest.raises(ValueError, match="splits, not classes"):
            list_stems(root, split=split)


@pytest.mark.parametrize(
    "names",
    [
        ["bus", "car", "train"],
        ["invalid", "valid"],
        ["freight_train", "steam_train"],
        ["bullet train", "cat", "test tube"],
        ["bus/images", "train/images"],
        ["bus", "train", "train/diesel", "train/steam"],
        ["bus/a", "car/b", "ship/c", "tram/d", "train/e", "train/f"],
    ],
    ids=str,
)
def test_class_may_have_the_name_of_a_split(names, tmp_path):
    create_files(tmp_path, *(f"{name}/0.png" for name in names))
    assert list_stems(tmp_path)[1] == sorted(Path(name).parts[0] for name in names)
    assert folder_splits(tmp_path) == set()


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["bus", "car", "train/diesel", "train/steam"], "train could be a split or a class, beside .'bus', 'car'"),
        (["a", "b", "c", "d", "test/a", "test/b"], "test could be a split or a class"),
        (["data/train/cat", "data/test/cat", "figures"], "data holds splits, beside .'figures'"),
    ],
)
def test_ambiguous_layout_raises(names, message, tmp_path):
    create_files(tmp_path, *(f"{name}/0.png" for name in names))
    with pytest.raises(ValueError, match=message):
        list_image_folder(tmp_path)


def test_two_directories_for_one_split_raise_unless_one_name_is_exact(tmp_path):
    create_files(tmp_path, "train_images/cat/1.png", "train_masks/cat/2.png", "test_images/3.png")
    with pytest.raises(ValueError, match=r"several directories.*train_masks"):
        list_stems(tmp_path, split="train")
    (tmp_path / "train_images").rename(tmp_path / "Train")
    for split, stem, unused_name in (("train", "1", "train_masks"), ("train_masks", "2", "Train")):
        with pytest.warns(match=unused_name):
            assert list_stems(tmp_path, split=split) == ([stem], ["cat"])


@pytest.mark.parametrize("name", ["test", "test/images", "test/test", "seg_test/seg_test"])
def test_split_without_classes_has_no_labels(name, tmp_path):
    create_files(tmp_path, "train/car/1.png", "train/train/2.png", f"{name}/3.png")
    assert list_stems(tmp_path, split="train") == list_stems(tmp_path / "train") == (["1", "2"], ["car", "train"])
    assert list_stems(tmp_path, split="test") == list_stems(tmp_path / Path(name).parts[0]) == (["3"], None)
    with pytest.raises(ValueError, match="no split 'val'"):
        list_stems(tmp_path / "train", split="val")


def test_single_split_needs_no_split_argument(tmp_path):
    create_files(tmp_path, "seg_train/cat/1.png", "seg_train/dog/2.png")
    assert list_stems(tmp_path) == list_stems(tmp_path, split="train") == (["1", "2"], ["cat", "dog"])


def test_symbolic_links_are_followed_once(tmp_path):
    create_files(tmp_path, "photos/cat/1.png", "elsewhere/2.png")
    (tmp_path / "photos/cat/more").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "photos/cat/up").symlink_to(tmp_path / "photos")
    assert list_stems(tmp_path / "photos") == (["1", "2"], ["cat", "cat"])


@pytest.mark.parametrize(
    ("pattern", "extra_name", "message"),
    [
        ("{}", "loose.png", "no class.*loose"),
        ("archive/{}", "preview.png", "no class.*preview"),
        ("{}", "Unlabeled/3.png", "no class.*3.png"),
        ("{}", "cat/3", "not known.*3"),
        ("{}", "cat/3.CR2", "not known.*CR2"),
        ("{}", "fox/notes.txt", "without images.*fox"),
        ("train/{}", "holdout/cat/3.png", "holdout"),
        ("seg_train/{}", "seg_pred/seg_pred/3.png", "seg_pred"),
        ("train/{}", "external/cat/3.png", "external"),
        ("{}/train", "cat/val/3.png cat/other/4.png", "other"),
        ("train/{}", "test/3.png val/notes.txt", "without images.*val"),
    ],
)
def test_omitted_paths_are_named_in_a_warning(pattern, extra_name, message, tmp_path):
    create_files(tmp_path, f"{pattern.format('cat')}/1.png", f"{pattern.format('dog')}/2.png", *extra_name.split())
    with pytest.warns(match=message):
        assert list_stems(tmp_path, split="train" if "train" in pattern else None) == (["1", "2"], ["cat", "dog"])
