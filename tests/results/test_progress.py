from pathlib import Path

import numpy as np
import pytest

from rlkit import load_progress

CLEAN = "Iteration,AverageReturn\n0,nan\n1,-2.5\n"


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.encode(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n\r\n").encode(),
        CLEAN.replace(",", ";").encode(),
        CLEAN.replace(",", "\t").replace("nan", "").encode(),
        CLEAN.rstrip().encode(),
        (CLEAN + "2").encode(),
    ],
)
def test_other_spellings_of_a_file_give_the_same_numbers(data):
    Path("progress.csv").write_bytes(data)
    np.testing.assert_equal(
        load_progress("."), {"Iteration": [0, 1], "AverageReturn": [np.nan, -2.5]}
    )


def test_a_number_that_a_live_run_has_half_written_is_left_out():
    Path("progress.csv").write_text(CLEAN + "2,-31")
    Path("metadata.json").write_text('{"status": "running"}')
    assert len(load_progress(".")["Iteration"]) == 2


@pytest.mark.parametrize(
    ("text", "message"),
    [("a,b\n1\n2,3\n", "line 2"), ("a,a\n1,2\n", "column 2"), ('a,b\n"1,234",2\n', "1,234")],
)
def test_an_unclear_file_gets_a_message(text, message):
    Path("t.csv").write_text(text)
    with pytest.raises(ValueError, match=message):
        load_progress("t.csv")
