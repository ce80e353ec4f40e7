"""The manual's tables. Each lies between the lines `<!--NAME-->` and `<!--/NAME-->` of a page.

A row is a dict from the columns' names to their texts.
"""

import platform
import re
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SHARED = "steps", "seeds", "on"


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


def condensed(rows):
    """As `markdown`, but a column of `SHARED` with one value becomes a note under the table."""
    same = [x for x in SHARED if x in rows[0] and all(row[x] == rows[0][x] for row in rows)]
    table = markdown([{x: cell for x, cell in row.items() if x not in same} for row in rows])
    note = "; ".join(f"{name} {rows[0][name]}" for name in same)
    return f"{table}\n\n*{note}*" if note else table


def _find(docs, name):
    """The page that has the table, and the match of what lies between its markers."""
    for page in sorted(Path(docs).glob("*.md")):
        if found := re.search(f"<!--{name}-->\n(.*)<!--/{name}-->", page.read_text("utf-8"), re.S):
            return page, found
    raise SystemExit(f"no page in {docs} has the lines <!--{name}--> and <!--/{name}-->")


def read(docs, name):
    """The rows of a table, with the columns that `condensed` took out."""
    text = _find(docs, name)[1][1]
    lines = re.findall(r"^\|(.*)\|$", text, re.M)
    cells = [[cell.strip() for cell in line.split("|")] for line in lines]
    note = re.search(r"^\*(.*)\*$", text, re.M)
    same = dict(item.split(" ", 1) for item in note[1].split("; ")) if note else {}
    return [dict(zip(cells[0], row, strict=True)) | same for row in cells[2:]]


def write(docs, name, text):
    page, found = _find(docs, name)
    before, after = found.string[: found.start(1)], found.string[found.end(1) :]
    page.write_text(f"{before}\n{text}\n\n{after}", "utf-8")
