"""Nothing that happens to progress.csv loses a row, or stops a run or a resume."""

import errno
import os
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest

from rlkit import load_progress, logger, resume_experiment, run_experiment
from tests.helpers import ROOT, files_of, table

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

PROGRESS = Path("run/progress.csv")
WHOLE = "Iteration,Half,Late\n0,0.0,nan\n1,0.5,nan\n2,1.0,'007\n3,1.5,'007\n4,2.0,'007\n"
EDITS = {
    "semicolons": lambda text: text.replace(",", ";").replace(".", ","),
    "title": lambda text: "My run\n" + text,
    "no header": lambda text: text.split("\n", 1)[1],
    "one digit": lambda text: text.replace("0.5", "0.7"),
    "Windows": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
}


class Crash(Exception):
    pass


def run(after_row=lambda itr: None, saves=True):
    """A loop that starts again from its first row when it is resumed."""

    def loop(variant):
        for itr in range(5):
            logger.record_tabular("Iteration", itr)
            logger.record_tabular("Half", itr / 2)
            if itr >= 2:
                logger.record_tabular("Late", "007")
            logger.dump_tabular()
            after_row(itr)
            if saves:
                logger.save_itr_params(itr, {})

    run_experiment(loop, log_dir="run", seed=1, resume=True)


def crash_after(last, **options):
    def crash(itr):
        if itr == last:
            raise Crash

    with pytest.raises(Crash):
        run(crash, **options)


def save_in_place(edit):
    PROGRESS.write_bytes(data := edit(PROGRESS.read_text()).encode())
    return data


def set_aside():
    return [file.read_bytes() for file in sorted(Path("run").glob("edited_progress_*.csv"))]


@pytest.mark.parametrize("when", [1, 2, 4])
@pytest.mark.parametrize("edit", [*EDITS.values(), lambda text: text[:20]], ids=[*EDITS, "cut"])
def test_an_edit_during_the_run_is_set_aside(edit, when):
    def after_row(itr):
        if itr == when:
            edited.append(save_in_place(edit))
            os.utime(PROGRESS, (1, 1))  # a person is never as quick as the file system's clock

    edited = []
    run(after_row)
    assert PROGRESS.read_text() == WHOLE and set_aside() == edited


@pytest.mark.parametrize("saves", [False, True])
@pytest.mark.parametrize("is_finished", [False, True])
@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_before_a_resume_is_set_aside(edit, is_finished, saves):
    run(saves=saves) if is_finished else crash_after(3, saves=saves)
    edited = save_in_place(EDITS[edit])
    run(saves=saves)
    assert PROGRESS.read_text() == WHOLE and set_aside() == [edited]


@pytest.mark.parametrize("loss", [PROGRESS.unlink, lambda: PROGRESS.write_text("")])
def test_a_lost_file_is_back_with_the_next_row(loss):
    def after_row(itr):
        assert load_progress("run")["Iteration"].tolist() == list(range(itr + 1))
        loss()

    run(after_row)
    assert PROGRESS.read_text() == WHOLE and not set_aside()


def test_a_failed_loop_that_resumes_from_its_own_file_keeps_its_rows_without_the_csv():
    def loop(variant):
        logger.record_tabular("Attempt", int(Path("mark").exists()))
        logger.dump_tabular()
        if not Path("mark").exists():
            Path("mark").touch()
            raise Crash

    with pytest.raises(Crash):
        run_experiment(loop, log_dir="run")
    PROGRESS.unlink()
    run_experiment(loop, log_dir="run", resume=True)
    assert PROGRESS.read_text() == "Attempt\n0\n1\n"


@pytest.fixture
def locked(monkeypatch):
    """While it is entered, progress.csv can only be read, as when a spreadsheet shows it."""

    def refusing(method):
        def refuse(*arguments, **options):
            if PROGRESS.resolve() in arguments and options.get("mode") not in ("r", "rb"):
                raise PermissionError(errno.EACCES, "Permission denied")
            return method(*arguments, **options)

        return refuse

    @contextmanager
    def lock():
        with monkeypatch.context() as patch:
            for name in ("open", "rename", "replace"):
                patch.setattr(Path, name, refusing(getattr(Path, name)))
            yield

    return lock


def test_a_locked_file_stops_neither_a_resume_nor_its_rows_and_catches_up(locked):
    crash_after(1)
    before = PROGRESS.read_text()
    with locked():
        crash_after(3)
    assert PROGRESS.read_text() == before
    assert Path("run/debug.log").read_text().count("cannot be written") == 1
    run()
    assert PROGRESS.read_text() == WHOLE and not set_aside()


@pytest.mark.parametrize("left", ["Iteration,Half\n0,0.0\n1,0.5\n", WHOLE[:45]])
def test_what_a_kill_leaves_of_the_two_files_is_no_edit(left):
    crash_after(2, saves=False)
    PROGRESS.write_text(left)
    with open("run/rows.jsonl", "a") as record:
        record.write('{"Iteration":3,"Ha')
    run(saves=False)
    assert PROGRESS.read_text() == WHOLE and not set_aside()


def test_a_lost_record_is_made_again_from_the_csv():
    crash_after(3)
    Path("run/rows.jsonl").unlink()
    run(lambda itr: itr == 3 and Path("run/rows.jsonl").unlink())
    PROGRESS.unlink()
    run()
    assert PROGRESS.read_text() == WHOLE


def old_run(version, edit):
    shutil.copytree(ROOT / f"tests/fixtures/cut-{version}/acktr/run", "run")
    before = table("run")
    return before, save_in_place(edit)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    "edit",
    [
        EDITS["semicolons"],
        EDITS["Windows"],
        lambda text: text.replace(",", "\t"),
        lambda text: text.replace(",", ", "),
        lambda text: text.replace("\n", ",,\n") + ",,,\n\n",
        lambda text: "".join('"' + line.replace(",", '","') + '"\n' for line in text.split()),
    ],
)
def test_an_old_runs_record_is_built_from_its_csv_as_a_spreadsheet_saved_it(version, edit):
    before, edited = old_run(version, edit)
    resume_experiment("run", n_itr=4, trusted=True)
    after = [row[: len(before[0])] for row in table("run")]
    assert after[:4] == before[:4] and len(after) == 5 and set_aside() == [edited]


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    "edit",
    [
        lambda text: "\n".join(text.split()[:3]) + "\n",
        lambda text: "\n".join([text.split()[0], *text.split()[:0:-1]]) + "\n",
        EDITS["title"],
    ],
)
def test_an_old_run_whose_only_copy_of_its_rows_is_spoilt_is_left_as_it_is(version, edit):
    old_run(version, edit)
    before = files_of("run")
    with pytest.raises(ValueError, match=r"put back the progress\.csv"):
        resume_experiment("run", n_itr=4, trusted=True)
    assert files_of("run") == before
