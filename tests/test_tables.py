import csv
import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from regime_jax.io import tables
from regime_jax.io.tables import csv_text, read_table

CLEAN = [[1.5, -2], [1234.5, 0.25]]


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("tables") / "table.csv"

    def read(text, required=()):
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_table(path, required)

    return read


@pytest.mark.parametrize("required", [(), ("speed", "cost")])
@pytest.mark.parametrize(
    "text",
    [
        "speed,cost\n1.5,-2\n1234.5,0.25",
        "\ufeffspeed;cost\r\n1,5;-2\r\n1.234,5;0,25\r\n",
        "speed\tcost\r1.5\t−2\r1\u00a0234.5\t2.5E-1\r",
        ' SPEED , "Cost"\n\n 1.5 , -2.0\n,\n"1,234.5", .25\n,,\n',
        "Trips, of the spring\n\nnote,cost,speed,\na; b,-2,1.5,\n,0.25,1234.5,\n",
        'sep=;\nTrips;;\n;speed;cost\n0;1,5;-2\n1;"1234,5";0,25\n',
        "speed,cost\n1.5,-2\nspeed,cost\n1234.5,0.25\n",
    ],
)
def test_spreadsheet_forms_give_the_clean_result(read, text, required):
    assert read(text, required).numbers(["speed", "cost"]).tolist() == CLEAN


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("x;y\n1,234;1", 1.234),
        ("x,y\n1.234,1", 1.234),
        ("x;y\n1.234;0,5", 1234),
        ("x;y\n1.234;0.5", 1.234),
        ('x,y\n"1,234",0.5', 1234),
    ],
)
def test_the_rest_of_the_file_settles_a_mark(read, text, value):
    assert read(text).numbers(["x", "y"])[0, 0] == value


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x;y\n1;1\n1.234;1", r"row 3: 'x' is '1.234', which could be 1.234 or 1234"),
        ('x,y\n"1,234",1', "row 2.*could be"),
        ("Title\n\nx,y\n1,#DIV/0!", "row 4: 'y' is '#DIV/0!'"),
        ("x,y\n1,\n1,2", "row 2: 'y' is empty"),
        ("x,y\n1,1e999", "row 2.*not a finite number"),
        ("x,y\n1,5,2", "row 2: 3 cells under 2 column names"),
        ('x,y,note\n1,2,"open\n3,4,\n', "row 2: a quote is opened"),
        ("name,x,y\na,1,2\nTotal,1,2", "row 3.*totals"),
        ("x,y,X\n1,2,3", "2 columns named 'x'"),
        ("x,z\n1,2", "no column named 'y'. Row 1 has: 'x', 'z'"),
        ("", "no row of column names"),
        ("x,y\né,1".encode("cp1252"), "CSV UTF-8"),
    ],
)
def test_refusals_name_the_cause_and_the_row(read, text, message):
    with pytest.raises(ValueError, match=message):
        read(text, ["x", "y"]).numbers(["x", "y"])


def test_a_column_with_units_is_not_passed_over(read):
    table = read("x,price,mass,note,day\n1,$2,3 kg,run 4,2026-01-02")
    assert table.numeric_columns(besides=["X"]) == ["price", "mass"]


def test_a_file_above_the_limit_is_refused(read, monkeypatch):
    monkeypatch.setattr(tables, "MOST_BYTES", 5)
    with pytest.raises(ValueError, match="above the limit"):
        read("x,y\n1,2\n")


@given(st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1), st.booleans())
def test_numbers_survive_either_decimal_mark(read, numbers, european):
    text = csv_text([["x", "y"], *([number, 1] for number in numbers)], ";" if european else ",")
    table = read(text.replace(".", ",") if european else text)
    np.testing.assert_array_equal(table.numbers(["x"])[:, 0], numbers)


@given(st.text("=+-@'\",;\t\na1 ", min_size=1).filter(lambda text: text == text.strip()))
def test_text_stays_text_and_comes_back(read, name):
    text = csv_text([["id", "name"], ["a", name]])
    assert not list(csv.reader(io.StringIO(text)))[1][1].startswith(("=", "+", "-", "@"))
    assert read(text, ["id", "name"]).text("name") == [name]
