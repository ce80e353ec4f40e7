import csv
import re
from pathlib import Path

import numpy as np
import pytest

from rlkit import load_progress
from rlkit.results import progress
from tests.helpers import ROOT

CLEAN = "Iteration,AverageReturn\n0,nan\n1,-2.5\n"
REAL = (ROOT / "tests/fixtures/format-1/progress.csv").read_text()
HEADER, BODY = REAL.split("\n", 1)
GERMAN = REAL.replace(",", ";").replace(".", ",")
PADDING = "," * HEADER.count(",")

FORMS = {
    "as logged": REAL,
    "byte-order mark": REAL.encode("utf-8-sig"),
    "UTF-16 with tabs": REAL.replace(",", "\t").encode("utf-16"),
    "UTF-16 with decimal commas": GERMAN.replace(";", "\t").encode("utf-16"),
    "cp1252": f"Läufe für März\r\n{GERMAN}".encode("cp1252"),
    "CRLF and empty rows": REAL.replace("\n", "\r\n\r\n"),
    "CR": REAL.replace("\n", "\r"),
    "no last line end": REAL.rstrip(),
    "half a last row": REAL + "2,4",
    "semicolons": REAL.replace(",", ";"),
    "decimal commas": GERMAN,
    "quoted decimal commas": re.sub("[^;\n]+", r'"\g<0>"', GERMAN).replace(";", ","),
    "sep line": "sep=;\n" + GERMAN,
    "title": "TRPO, Pendulum; seed 1\n\n" + REAL,
    "padded title": f"Results{PADDING}\nSeed,1{PADDING[1:]}\n{PADDING}\n{REAL}{PADDING}\n",
    "group names": f"Count,Count{',Other' * (len(PADDING) - 1)}\n{REAL}",
    "units": f"{HEADER}\n,steps{',s' * (len(PADDING) - 1)}\n{BODY}",
    "dashes for units": f"{HEADER}\n-{PADDING.replace(',', ',-')}\n{BODY}",
    "points kept before exponents": re.sub(r",(?=\d+e)", ".", GERMAN),
    "spaces": REAL.replace(",", ", "),
    "empty last column": REAL.replace("\n", ",\n"),
    "row numbers of pandas": f",{HEADER}\n" + re.sub(r"(?m)^(\d)", r"\1,\1", BODY),
    "empty for nan": REAL.replace("nan", ""),
    "n/a for nan": REAL.replace("nan", "n/a"),
    "errors for nan": GERMAN.replace("nan", "#DIV/0!"),
    "typographic minus": REAL.replace(",-", ",\u2212"),
    "brackets for minus": re.sub(",-([^,]+)", r",(\1)", REAL),
}


def read(data):
    Path("progress.csv").write_bytes(data.encode() if isinstance(data, str) else data)
    return load_progress(".")


@pytest.mark.parametrize("form", FORMS)
def test_other_spellings_of_a_file_give_the_same_numbers(form):
    rows = list(csv.DictReader(REAL.splitlines()))
    np.testing.assert_equal(read(FORMS[form]), {k: [float(r[k]) for r in rows] for k in rows[0]})


@pytest.mark.parametrize(
    "text",
    [
        'a,b\n"1,234",0.5\n',
        "a;b\n1.234;0,5\n",
        "a;b\n1\u202f234;50 %\n",
        "a;b\n1'234;0.5\n",
        "a\tb\n1,234E+03\t5,0E-01\n",
    ],
)
def test_other_cells_tell_a_thousands_mark_from_a_decimal_mark(text):
    assert read(text) == {"a": 1234, "b": 0.5}


def test_points_left_over_among_decimal_commas_are_decimal_points():
    columns = read("a;b\n0,5;-0.0\n1,234;0.25\n2,5;3,5\n")
    np.testing.assert_equal(columns, {"a": [0.5, 1.234, 2.5], "b": [0, 0.25, 3.5]})


def test_a_leftover_point_does_not_make_quoted_decimal_commas_thousands_marks():
    columns = read('a,b,c,d\n"1,234","0,5","2,5",-0.0\n')
    assert columns == {"a": 1.234, "b": 0.5, "c": 2.5, "d": 0}


def test_a_number_that_a_live_run_has_half_written_is_left_out():
    Path("metadata.json").write_text('{"status": "running"}')
    assert len(read(CLEAN + "2,-31")["Iteration"]) == 2


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_names_keep_their_accents_and_symbols_in_any_encoding(encoding):
    assert read("Größe,Wärme (°C)\n1,2\n".encode(encoding)) == {"Größe": 1, "Wärme (°C)": 2}


def test_a_character_that_a_live_run_has_half_written_does_not_garble_the_rest():
    Path("metadata.json").write_text('{"status": "running"}')
    assert read("Größe,Ort\n1,Köln\n2,Kö".encode()[:-1]) == {"Größe": 1, "Ort": "Köln"}


def test_a_stray_word_among_numbers_is_named():
    with pytest.warns(UserWarning, match="'b' is read as text, because of 'about 3' in line 3"):
        assert read("a,b\n1,2\n2,about 3\n3,4\n")["a"].tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b\n1\n2,3\n", "line 2 has 1 cell,"),
        ("a,a\n1,2\n", "column 2 has the name 'a'"),
        ("a,,c\n1,2,3\n", "column 2 has a value in line 2, but no name"),
        ("1,2\n3,4\n", "no header"),
        (CLEAN + CLEAN, "line 4 repeats the header"),
        ('a,b\n"1,234",2\n', "'1,234' in line 2 may have a decimal mark or a thousands mark"),
        ("a;b\n1.234;2\n", "'1.234' in line 2 may have"),
        ("a;b\n0.0006;14.189.385\n", "'0.0006' in line 2 has a decimal point, but '14.189.385'"),
        ("a;b;c\n0,5;0.25;1.234\n", "'0.25' in line 2 has a decimal point"),
        ("a;b;c\n0,5;0.25;1,234\n", "'0.25' in line 2 has a decimal point"),
        (b"PK\3\4\0\0", "not a text file"),
        ("a," * 10_001 + "\n", "limit for a log is 10,000"),
        ("a\n" + "1\n" * 2_000_000, "limit for a log is 2,000,000"),
    ],
    ids=lambda value: repr(value[:24]),
)
def test_an_unclear_file_gets_a_message(text, message):
    with pytest.raises(ValueError, match=f"progress.csv: .*{message}"):
        read(text)


def test_a_huge_file_is_refused_unread():
    with open("progress.csv", "wb") as file:
        file.truncate(progress.MAX_BYTES + 1)
    with pytest.raises(ValueError, match="limit for a log is 250,000,000"):
        load_progress(".")
