"""The setting `compiler`: what runs the replayed updates of a run."""

from importlib.util import find_spec

from rlkit.checks import InputError, check_choice, import_extra

COMPILERS = ("auto", "numba", "numpy", "none")
# From this length on, a run wins back the seconds that compiling takes with an empty cache.
UPDATES_WORTH_COMPILING = 30_000
STEPS_WORTH_COMPILING = 500_000  # env steps, for an algorithm that learns from large batches


def check_compiler(compiler: str) -> str:
    if check_choice("compiler", compiler, COMPILERS) == "numba":
        try:
            _load_numbas_blas()
        except InputError as error:  # a resume asks for Numba without the user naming it
            raise InputError(f"{error}. To do without it, set the compiler to numpy") from None
    return compiler


def chosen_compiler(compiler: str, is_long_run: bool) -> str:
    """What the setting comes to. "auto" is Numba, if it is installed and has the time to pay."""
    if compiler != "auto":
        return compiler
    is_numba = is_long_run and find_spec("numba") and find_spec("scipy")
    return check_compiler("numba" if is_numba else "numpy")


def _load_numbas_blas() -> None:
    """Load the BLAS that compiled programs call, so that a run can limit its threads."""
    if not find_spec("numba"):
        import_extra("numba")  # which says what to install
    import_extra("scipy.linalg")
