import shutil
import subprocess
from pathlib import Path

import pytest

from rlkit import compare
from rlkit.cli.main import main
from tests.results.made_up import write_seeds


@pytest.mark.parametrize(
    ("label", "latex"),
    [
        ("λ=0.95", r"$\lambda$=0.95"),
        ("Δ ≤ 10²", r"$\Delta$ $\leq$ 10$^2$"),
        ("Größe í", r"Gr\"{o}ße \'{\i}"),
        ("--fast", "-{}-fast"),
        ("a中文", r"a{\ifdefined\Umathcode 中文\else(U+4E2D U+6587)\fi}"),
    ],
)
def test_a_label_is_spelt_with_latexs_own_commands(label, latex):
    write_seeds("d", [[1]], algo=label)
    assert f"\n{latex} & 1 &" in compare("d").format("latex")


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not installed")
def test_pdflatex_compiles_a_table_with_any_character():
    blocks = range(0x250), range(0x370, 0x460), range(0x2000, 0x2270), range(0x1F600, 0x1F602)
    characters = "".join(chr(point) for block in blocks for point in block)
    labels = ["[a]", "*b", "中", *(characters[i : i + 60] for i in range(0, len(characters), 60))]
    for index, label in enumerate(labels):
        write_seeds(f"d/{index}", [[-index]], algo=label, env="λ_%\n")
    assert main(["compare", "d", "--aggregate", "-o", "table.tex"]) == 0
    Path("paper.tex").write_text(
        r"\documentclass{article}\begin{document}\input{table}\end{document}"
    )
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "-draftmode", "paper.tex"]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    assert result.returncode == 0, result.stdout[-1000:]
    assert "Missing character" not in Path("paper.log").read_text(errors="replace")
