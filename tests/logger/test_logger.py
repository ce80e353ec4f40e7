import re
from pathlib import Path

import numpy as np
import pytest
import torch

from rlkit import load_progress, load_snapshot, logger


def dump(*rows):
    logger.add_tabular_output("t.csv")
    for row in rows:
        for key, value in row.items():
            logger.record_tabular(key, value)
        logger.dump_tabular()
    return Path("t.csv").read_text()


def test_columns_keep_their_first_order_and_late_ones_are_added():
    assert dump({"a": 1}, {"b": 3, "a": 2}, {"b": 4}) == "a,b\n1,nan\n2,3\nnan,4\n"


def test_scalars_of_every_library_keep_all_their_digits():
    row = {
        "a": 0.1 + 0.2,
        "b": np.float32(0.5),
        "c": torch.ones(1, requires_grad=True),
        "d": np.True_,
    }
    assert dump(row) == "a,b,c,d\n0.30000000000000004,0.5,1.0,1\n"
    with pytest.raises(ValueError, match="'e' takes one number"):
        logger.record_tabular("e", np.zeros(2))


def test_an_existing_file_is_continued_after_its_last_whole_row():
    Path("t.csv").write_text("a,b\n1,2\n3,4")
    assert dump({"b": 5}) == "a,b\n1,2\nnan,5\n"


def test_text_stays_text_in_a_spreadsheet_and_comes_back_whole():
    texts = ["=1+1", "@x", "'=y", 'a,"b"\nc\rd']
    assert dump(*({"=name": text, "n": -1} for text in texts)).startswith("'=name,n\n'=1+1,-1\n")
    assert load_progress("t.csv")["=name"].tolist() == texts


NUMBER_LIKE = ["007", "1234e56", "1,5", "1.234", "5%", "(3)", " 7", "1_000", "\u22125", "inf"]
MISSING_LIKE = ["", " ", "nan", "None", "n/a", "#DIV/0!", "Err:502", "\u2013"]


@pytest.mark.parametrize("text", [*NUMBER_LIKE, *MISSING_LIKE, "a;b;c;d", "a\tb\tc\td", "'tis"])
@pytest.mark.parametrize("others", [{}, {"n": 1.5}])
def test_text_is_never_read_as_a_number_or_as_several_cells(text, others):
    dump(*[others | {"text": text}] * 3)
    columns = {name: column.tolist() for name, column in load_progress("t.csv").items()}
    assert columns == {name: [cell] * 3 for name, cell in (others | {"text": text}).items()}


def test_text_and_names_with_another_spreadsheets_delimiter_are_quoted():
    written = dump({"a;=1": "b;=2", "c": "d\t=3", "e": " =SUM(1)", "f": "plain text"})
    assert written == '"a;=1",c,e,f\n"b;=2","d\t=3",\' =SUM(1),plain text\n'


def test_a_first_row_of_text_is_not_taken_for_units():
    dump({"a": "x", "b": "y"}, {"a": "z"})
    assert load_progress("t.csv")["a"].tolist() == ["x", "z"]


def test_misc_stat_and_tabular_prefixes_name_columns_but_text_prefixes_do_not():
    logger.add_tabular_output("t.csv")
    with logger.prefix("itr #1 | "), logger.tabular_prefix("Eval"):
        logger.record_tabular_misc_stat("X", torch.tensor([1, 2, 6]))
    logger.dump_tabular()
    expected = {"Average": 3, "Std": (14 / 3) ** 0.5, "Median": 2, "Min": 1, "Max": 6}
    assert {k: v[0] for k, v in load_progress("t.csv").items()} == pytest.approx(
        {f"EvalX{name}": value for name, value in expected.items()}
    )


def test_a_mean_covers_one_row_and_a_set_cell_starts_it_anew():
    logger.add_tabular_output("t.csv")
    with logger.tabular_prefix("Critic"):
        for loss in (1, np.float32(2), torch.tensor([6.0])):
            logger.record_mean("Loss", loss)
    logger.dump_tabular()
    logger.record_mean("CriticLoss", 10.0)
    logger.dump_tabular()
    logger.record_mean("CriticLoss", 100.0)
    logger.record_tabular("CriticLoss", 5.0)
    logger.dump_tabular()
    assert load_progress("t.csv")["CriticLoss"].tolist() == [3, 10, 5]


@pytest.mark.parametrize("value", ["text", [1.0], np.zeros(2)])
def test_a_mean_takes_one_number(value):
    with pytest.raises(ValueError, match="column 'Loss'"):
        logger.record_mean("Loss", value)


def test_a_line_has_a_timestamp_and_the_prefixes(capsys):
    logger.add_text_output("logs/a.log")
    with logger.prefix("[name] "), logger.prefix("itr #3 | "):
        logger.log("message")
    logger.remove_text_output("logs/a.log")
    line = capsys.readouterr().out
    logger.log("later")
    assert re.fullmatch(r"\d{4}-\d\d-\d\d [\d:.]+ \S+ \| \[name\] itr #3 \| message\n", line)
    assert Path("logs/a.log").read_text() == line


@pytest.mark.parametrize(
    ("mode", "kept", "newest"),
    [("last", [], 2), ("gap", [0, 2], 2), ("all", [0, 1, 2, 3], 3), ("none", [], None)],
)
def test_the_mode_and_the_gap_decide_the_files(mode, kept, newest):
    logger.set_snapshot_dir("s")
    logger.set_snapshot_mode(mode)
    logger.set_snapshot_gap(2)
    for itr in range(4):
        logger.save_itr_params(itr, {})
    expected = {f"itr_{itr}.pt": itr for itr in kept} | ({"params.pt": newest} if newest else {})
    assert {file.name: load_snapshot(file)["itr"] for file in Path().glob("s/*")} == expected
