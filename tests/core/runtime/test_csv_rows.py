import io
import random

import pytest

from sunfed.errors import InputError
from sunfed.runtime.csv_rows import read_rows
from sunfed.runtime.inputs import InputSpec

ROWS = [[1.5, -2.0, 300.0, 0.25], [0.0, 0.001, 4.125, 7.0]]


def rows(text, width=4):
    return [values for _, values in read_rows(io.StringIO(text, newline=None), width)]


@pytest.mark.parametrize(
    "text",
    [
        "1.5,-2,300,.25\n0,1e-3,4.125,7",
        "a,b,c,d\r\n1.5, -2, 300, 0.25,\r\n\r\n,,,\r\n0,0.001,4.125,+7,\r\n",
        'Logger 7\nExported,2026\n\n"a";"b";"c";"d"\n"1,5";"-2";"300";"0,25"\n0;0,001;4,125;7\n',
        "sep=;\n1.5;\N{MINUS SIGN}2;300;0.25\n0;0.001;4.125;7\n",
        "0,1,2,3\n1.5,-2,300,0.25\n# a remark\n0,0.001,4.125,7\n",
        "1.5\t-2\t300\t0.25\n0\t0.001\t4.125\t7\n",
        "  1.5    -2  300 0.25\n    0 0.001 4.125   7\n",
    ],
)
def test_tables_as_people_save_them(text):
    assert rows(text) == ROWS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1,2,x,5\n", "column 3 is 'x'"),
        ("#DIV/0!,2,3,5\n", "column 1 is '#DIV/0!'"),
        ("1,2,,5\n", "column 3 is ''"),
        ("1,2,nan,5\n", "column 3 is 'nan'"),
        ("1,2,1e39,5\n", "column 3 is '1e39'"),
        ('1,2,"1,234",5\n', "column 3 is '1,234'"),
        ("1;2,5;1.234;5\n", "column 3 is '1.234'"),
        ("12:00,1,2,3,5\n", "it has 5 values, and the model takes 4. Leave out"),
        ("1,3\n", "it has 2 values"),
    ],
)
def test_a_bad_first_row_is_named_and_not_taken_for_a_header(text, message):
    assert message in rows(text)[0]


@pytest.mark.parametrize(
    ("data", "message"),
    [(b"1;2;1,234;5\n", "decimals or thousands"), ("1,2,3,5".encode("utf-16"), "UTF-8"), (b"", "no row of numbers")],
)
def test_a_file_in_doubt_is_refused_whole(data, message):
    ((place, values),) = InputSpec((4,)).read([data])
    assert values is None and message in place.error


def test_any_text_gives_finite_rows_or_messages():
    chance, good = random.Random(0), 0
    for _ in range(1500):
        pieces = chance.choices([*'12,,,;;. \t\n\r"#e-', "3", "45", "1e99"], k=chance.randrange(30))
        try:
            found = [it for it in rows("".join(pieces), 2) if not isinstance(it, str)]
        except InputError:
            continue
        good += len(found)
        assert all(len(values) == 2 and max(map(abs, values)) < 3.5e38 for values in found)
    assert good > 20
