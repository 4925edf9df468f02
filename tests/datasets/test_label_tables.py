"""Label files as people, spreadsheets and annotation tools write them."""

import csv
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from skdd.datasets import read_image_csv


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def create_files(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()


def read_rows(text, **options):
    """Read `text`, whose lines are separated by " / ", as a label file. Return each row's cells, joined by spaces."""
    Path("list.csv").write_text(text.replace(" / ", "\n") + "\n", "utf-8")
    table = read_image_csv("list.csv", **options)
    return [" ".join([path.as_posix(), *cells]) for path, *cells in table.to_numpy()]


@settings(max_examples=150)
@given(
    st.sampled_from(",;\t|"),
    st.sampled_from([None, ("path", "label"), (" File Name", "CLASS "), ("scan", "species")]),
    st.sampled_from(["utf-8", "utf-8-sig"]),
    st.sampled_from(["/", "\\"]),
    st.sampled_from([None, "Our photos", "Image labels"]),
    st.lists(st.booleans(), min_size=3, max_size=3),
)
def test_result_is_independent_of_the_csv_dialect_and_layout(separator, header, encoding, slash, title, flags):
    is_swapped, is_padded, has_extensions = flags
    samples = [("sub/a, b.JPG", "007"), ("sub/2.png", "7"), ("sub/é.jpg", "None; or 1,5"), ("sub/4.png", "7")]
    create_files(*(path for path, _ in samples))
    rows = [((path if has_extensions else path[:-4]).replace("/", slash), label) for path, label in samples]
    rows = [row[::-1] if is_swapped else row for row in [*([header] if header else []), *rows]]
    with Path("list.csv").open("w", encoding=encoding, newline="") as file:
        writer = csv.writer(file, delimiter=separator)
        writer.writerows([[title], []] if title else [])
        writer.writerows(line for row in rows for line in ([[*row, ""], ["", "", ""]] if is_padded else [row]))
    assert read_image_csv("list.csv").to_numpy().tolist() == [[Path(path), label] for path, label in samples]


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("id,breed / a1,cat / b2,dog", {}),
        ("a1,cat / b2,dog", {}),
        ("id,cat,dog,Notes / a1,1.0E+00,0,dark / b2,0,1,", {}),
        ("Image,Id / a1.jpg,cat / b2.jpg,dog", {}),
        ("code,kind / a1,cat / b2,dog", {}),
        ("image_id,cat,dog,fox / a1,1.0,0.0,0.0 / b2,0.0,1.0,0.0", {}),
        ("image,cat,dog,age / a1,1,0,7 / b2,0,1,3", {"label": ["cat", "dog"]}),
        (",filename,cat,dog / 0,a1.jpg,True,False / 1,b2.JPG,False,True", {}),
        ("mask,path,label / masks/m.png,a1,cat / masks/n.png,b2,dog", {}),
        ("path,filename,label / train,a1.jpg,cat / train,b2.jpg,dog", {"image": "filename", "group": "path"}),
        ("left,right,label / masks/m.png,a1,cat / masks/n.png,b2,dog", {"image": "right"}),
        ("file,label,target / a1.jpg,cat,0 / b2.jpg,dog,1", {}),
        ("a1.jpg\tcat\t5 / b2.jpg\tdog\t6", {"label": "2"}),
        ("train/a1.jpg cat / train/b2.jpg dog", {}),
        (r"path,label / C:\Users\ann\train\a1.jpg,cat / /home/bob/train/b2.jpg,dog", {}),
        ("path,label / train/a1.jpg,cat / /home/bob/train/b2.jpg,dog", {}),
        ("path,label / train/a1.jpg,cat / train/b2.jpg,dog", {"root": "train"}),
        ("id,image,choice / 1,/data/upload/3/0a1b2c3d-a1.jpg,cat / 2,/data/upload/4/4e5f6a7b-b2.jpg,dog", {}),
        ("image,choice / /data/local-files/?d=pets%2Fa1.jpg,cat / /data/local-files/?d=pets/b2.jpg,dog", {}),
        ("image,choice / s3://bucket/train/a1.jpg?expires=1,cat / s3://bucket/train/b2.jpg,dog", {}),
    ],
)
def test_images_and_labels_are_found(text, options):
    create_files("train/a1.jpg", "train/b2.jpg", "masks/m.png", "masks/n.png", "test/1.jpg", "test/2.jpg")
    rows = read_rows(text, **options)
    assert [row.removesuffix(" train") for row in rows] == ["train/a1.jpg cat", "train/b2.jpg dog"]


def test_label_equal_to_a_known_header_is_read_as_data():
    create_files("a.jpg", "b.jpg", "c.jpg")
    assert read_rows("a,sketch / b,photo / c,sketch") == ["a.jpg sketch", "b.jpg photo", "c.jpg sketch"]


def test_numeric_labels_are_not_read_as_image_ids():
    create_files(*(f"{index}.jpg" for index in range(5)))
    rows = read_rows("grade,scan / " + " / ".join(f"{index % 2},{index}" for index in range(5)))
    assert rows == [f"{index}.jpg {index % 2}" for index in range(5)]


@pytest.mark.parametrize(
    ("header", "cells", "expected_split"),
    [
        ("partition", ("train", "test"), "test"),
        ("Usage", ("Training", "PublicTest"), "test"),
        ("data set", ("TRAIN", "valid"), "val"),
        ("is_valid", ("False", "True"), "val"),
        ("is_training_image", ("1", "0"), "test"),
    ],
)
@pytest.mark.parametrize("label_header", ["label", "vehicle"])
def test_split_column_is_detected_under_other_headers(header, cells, expected_split, label_header):
    create_files("a.jpg")
    rows = read_rows(f"path,{label_header},{header} / a.jpg,train,{cells[0]} / b.jpg,car,{cells[1]}")
    assert rows == ["a.jpg train train", f"b.jpg car {expected_split}"]


def test_class_named_train_is_not_a_split():
    create_files("a.jpg")
    for header, expected in (("path,vehicle", "{},{}"), ("path,vehicle,split", "{},{},train")):
        lines = [expected.format(*row) for row in (("a.jpg", "train"), ("b.jpg", "train"), ("c.jpg", "car"))]
        assert read_rows(" / ".join([header, *lines])) == [line.replace(",", " ") for line in lines]


@pytest.mark.parametrize("prefix", ["", "/old/machine/"])
def test_missing_image_is_not_replaced_by_another_with_its_name(prefix):
    create_files("cat/1.jpg", "dog/2.jpg")
    rows = read_rows(f"path,label / {prefix}cat/1.jpg,cat / {prefix}cat/2.jpg,cat")
    assert rows == ["cat/1.jpg cat", f"{prefix}cat/2.jpg cat"]


@pytest.mark.parametrize(
    ("last_line", "message"), [("./a.jpg,cat", "repeated.*line 3"), ("b.jpg,Unlabeled", "unlabeled.*line 3")]
)
def test_dropped_rows_are_named(last_line, message):
    create_files("a.jpg")
    with pytest.warns(match=message):
        assert read_rows(f"path,label / a.jpg,cat / {last_line}") == ["a.jpg cat"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path,label / a.jpg,cat / b.jpg,", "Line 3 has no label"),
        ("path,label / a.jpg,cat / b.jpg,N/A", "Line 3 has no label"),
        ("path,label / a.jpg,cat / b.jpg,Cat", "Lines 2 and 3.*Use one spelling"),
        ("path,label,group / a.jpg,cat,1 / b.jpg,dog,1.0", "groups.*Use one spelling"),
        ("path,label / a.jpg,cat / test/../a.jpg,dog", "Lines 2 and 3 have conflicting values"),
        ("path,label / a.jpg,cat, tabby", "Line 2 has 3 cells"),
        ('path,label,notes / a.jpg,cat,"dark / b.jpg,dog,ok', "Line 2 has a quote"),
        ("path,label / a.jpg,dog / Total,1", "Line 3 has 'Total' instead of"),
        ("path,label,split / a.jpg,cat,holdout", "Line 2 has the split 'holdout'"),
        ("path,label,phase / a.jpg,cat,train / b.jpg,cat,test / c.jpg,cat,spare", "Line 4 has the split 'spare'"),
        ("path,width,kind / a.jpg,20,cat", "which column holds the labels"),
        ("path,x,y,kind / a.jpg,20,30,cat", "which column holds the labels"),
        ("path,male,female,kind / a.jpg,1,0,cat", "which column holds the labels"),
        ("path,phase / a.jpg,train / b.jpg,test", "which column holds the labels"),
        ("path,label,class / a.jpg,cat,x / b.jpg,dog,x", "could hold the labels"),
        ("before,after,label / a.jpg,test/1.jpg,cat", "could hold the images"),
        ("path,cat,dog / a.jpg,1,0 / b.jpg,1,1", "Line 3 has a 1 in 2 of"),
        ("path,cat,dog / a.jpg,1,0 / b.jpg,?,1 / c.jpg,0,1", r"Line 3 has '\?' in the column 'cat'"),
        ("id,label / 1,cat", "Line 2 has '1', which could be"),
        ("id,label / 0a1b,cat", "None of its images exists"),
        ("path,label / /old/train/2.jpg,cat", "None of its images exists"),
        ("path,label", "no rows"),
        ("a.jpg / b.jpg", "No row has both"),
    ],
)
def test_ambiguous_or_invalid_table_raises(text, message):
    create_files("a.jpg", "test/1.jpg", "test/2.jpg", "val/1.jpg")
    with pytest.raises(ValueError, match=message):
        read_rows(text)


def test_non_utf8_file_raises_unless_encoding_is_passed():
    create_files("a.jpg")
    Path("list.csv").write_text("path,label\na.jpg,é\n", "cp1252")
    with pytest.raises(ValueError, match="not utf-8 text"):
        read_image_csv("list.csv")
    assert read_image_csv("list.csv", encoding="cp1252")["label"].tolist() == ["é"]


def test_a_file_name_that_starts_like_a_comment_is_a_row(tmp_path):
    for name in ("# 1.png", "2.png"):
        Image.new("L", (8, 8)).save(tmp_path / name)
    (tmp_path / "labels.csv").write_text("path,label\n# 1.png,cat\n# checked twice,\n2.png,dog\n")
    assert read_image_csv(tmp_path / "labels.csv")["label"].tolist() == ["cat", "dog"]
