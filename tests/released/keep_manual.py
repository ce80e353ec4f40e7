"""Copy the examples and the names of a release's manual into tests/released/manual.

    python -m tests.released.keep_manual CHECKOUT

Run it on a checkout of each release, once that is out. It replaces the release before.
"""

import ast
import re
import shutil
import sys
from pathlib import Path

from tests.test_docs import blocks, files_and_commands

KEPT = Path(__file__).with_name("manual")


def pages_in(root):
    return [root / "README.md", *sorted(root.glob("docs/*.md"))]


def examples(root):
    """The Python code of each page that has any."""
    code = {page.stem.lower(): "\n".join(blocks(page, "python")) for page in pages_in(root)}
    return {name: text for name, text in code.items() if text}


def documented_names(root):
    """Each class, function, member and flag, and each argument as `function(argument)`."""
    reference = (root / "docs/api.md").read_text()
    calls = re.findall(r"^```py\n(.*?)\n```", reference, re.DOTALL | re.MULTILINE)
    names = set()
    for call in [*calls, *re.findall(r"^\*\*`(.*?)`\*\*", reference, re.MULTILINE)]:
        name, _, parameters = call.partition("(")
        arguments = ast.parse(f"def f({parameters or ')'}: pass").body[0].args
        listed = arguments.posonlyargs + arguments.args + arguments.kwonlyargs
        names |= {name, *(f"{name}({argument.arg})" for argument in listed)}
    manual = "\n".join(page.read_text() for page in pages_in(root))
    commands = re.findall(r"^rlkit .*|`rlkit [^`]*`", manual, re.MULTILINE)
    commands.append((root / "docs/command-line.md").read_text())
    return sorted(names | set(re.findall(r"(?<![\w-])--[a-z][\w-]*", " ".join(commands))))


if __name__ == "__main__":
    release = Path(sys.argv[1])
    shutil.rmtree(KEPT)
    KEPT.mkdir()
    (KEPT / "names.txt").write_text("\n".join(documented_names(release)) + "\n")
    for page, code in examples(release).items():
        (KEPT / f"{page}.py").write_text(code)
    for page in ("tutorial.md", "project.md", "command-line.md"):
        (KEPT / page).write_text(files_and_commands(release / "docs" / page))
