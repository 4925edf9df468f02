"""The parser of delimited text, for training logs and label files."""

import csv
import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from skdd._utils.tables import parse_table, read_text


def find_header(rows):
    return next((line_number for line_number, row in rows.items() if "name" in row), None)


@pytest.mark.parametrize(
    ("text", "line_numbers"),
    [
        ('name,size\na,"1,5"\nb,"2,5"\n', [2, 3]),
        ("name;size\na;1,5\nb;2,5", [2, 3]),
        ("Exported, today\nBy me, at home\n\nname;size\na;1,5\n;\nb;2,5\n;;;\n", [5, 7]),
        ('"Best" run\nname\tsize\t\n a \t1,5\t\n# a note\nname\tsize\t\nb\t2,5\t\n', [3, 6]),
        ("sep=|\n```\nname|size\n---|---\na|1,5\nb|2,5\n```\n", [5, 6]),
        ("name   size\n  a   1,5\n  b   2,5\n", [2, 3]),
    ],
)
def test_layouts_give_the_same_cells(text, line_numbers):
    frame = parse_table(text, find_header).to_frame()
    assert frame.to_dict("list") == {"name": ["a", "b"], "size": ["1,5", "2,5"]}
    assert frame.index.tolist() == line_numbers


def test_table_without_header_keeps_every_row():
    table = parse_table("my title\na b.jpg;1,5\nc d.jpg;2,5\n", find_header)
    assert table.header is None
    assert table.to_frame().to_numpy().tolist() == [["my title", ""], ["a b.jpg", "1,5"], ["c d.jpg", "2,5"]]


def test_multiline_cell_has_the_number_of_its_first_line():
    table = parse_table('name,size,notes\na,1,"dark,\nsmall, blurry"\nb,2,5" wide\n', find_header)
    assert table.rows == {2: ("a", "1", "dark,\nsmall, blurry"), 4: ("b", "2", '5" wide')}


@pytest.mark.parametrize(
    "rows",
    [
        'b,2,"blurry',
        'b,2,"blurry\nc,3\n',
        'b,2,"blurry\nc,3,ok\nd,4,5"\n',
        'b,2,"blurry\nc,3,"ok"\n',
        'b,",x\nc,",x\n',
        pytest.param('b,2,"blurry\n' + "c,3,ok\n" * 30_000, id="beyond the field size limit"),
    ],
)
def test_stray_quote_is_reported_with_its_line(rows):
    with pytest.raises(ValueError, match="Line 3 has a quote"):
        parse_table(f"name,size,notes\na,1,ok\n{rows}", find_header)


def test_extra_cell_is_reported_with_its_line():
    with pytest.raises(ValueError, match="Line 3 has 3 cells, but the header has 2"):
        parse_table("name,size,\na,1,\nb,2,5\n", find_header).to_frame()


@pytest.mark.parametrize(
    ("content", "message"), [(b" \n", "empty"), (b"caf\xe9", "not utf-8 text"), (b"a\0,\0", "NUL characters")]
)
def test_unreadable_text_is_reported(content, message, tmp_path):
    (tmp_path / "table.csv").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read_text(tmp_path / "table.csv", "utf-8-sig")


CELLS = st.text('ab ,;|\t"', max_size=5).map(lambda text: f"x{text}".strip())


@settings(derandomize=True, database=None, deadline=None, max_examples=100)
@given(st.lists(st.tuples(CELLS, CELLS), max_size=5), st.sampled_from(",;\t|"))
def test_csv_writer_output_round_trips(rows, separator):
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=separator, lineterminator="\n").writerows([("name", "size"), *rows])
    assert parse_table(buffer.getvalue(), find_header).rows == dict(enumerate(rows, start=2))
