"""The manual's tables. Each lies between the lines `<!--NAME-->` and `<!--/NAME-->` of a page.

A row is a dict from the columns' names to their texts.
"""

import platform
import re
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def hardware(device="cpu"):
    """The name of the GPU, or of the CPU."""
    if device.startswith("cuda"):
        import torch

        return torch.cuda.get_device_name(device)
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text() if info.exists() else "")
    return model[1] if model else platform.machine()


def markdown(rows):
    columns = list(rows[0])
    lines = columns, ["---"] * len(columns), *([row[name] for name in columns] for row in rows)
    return "\n".join(f"| {' | '.join(map(str, cells))} |" for cells in lines)


def _find(docs, name):
    """The page that has the table, and the match of what lies between its markers."""
    for page in sorted(Path(docs).glob("*.md")):
        if found := re.search(f"<!--{name}-->\n(.*)<!--/{name}-->", page.read_text("utf-8"), re.S):
            return page, found
    raise SystemExit(f"no page in {docs} has the lines <!--{name}--> and <!--/{name}-->")


def read(docs, name):
    lines = [line for line in _find(docs, name)[1][1].splitlines() if line.startswith("|")]
    cells = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]
    return [dict(zip(cells[0], row, strict=True)) for row in cells[2:]]


def write(docs, name, text):
    page, found = _find(docs, name)
    before, after = found.string[: found.start(1)], found.string[found.end(1) :]
    page.write_text(f"{before}\n{text}\n\n{after}", "utf-8")
