"""Any text as LaTeX that pdflatex compiles without a package."""

import re
import unicodedata
from itertools import groupby

from rlkit.checks import printable

_TEXT = {character: "\\" + character for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "`": r"\`{}",
}
# The letters and marks beyond ASCII that LaTeX's default fonts have.
_AS_THEY_ARE = set("ßæÆœŒøØłŁ¡¿§…\u2013\u2014\u2018\u2019\u201c\u201d")
# The names of the small Greek letters, in Unicode's order. Omicron is a Latin o.
_GREEK = (
    r"\alpha \beta \gamma \delta \varepsilon \zeta \eta \theta \iota \kappa \lambda \mu \nu \xi o "
    r"\pi \rho \varsigma \sigma \tau \upsilon \varphi \chi \psi \omega"
)
_MATH = {chr(0x3B1 + index): name for index, name in enumerate(_GREEK.split())}
_MATH |= {letter: _MATH[letter.lower()].replace("var", "").title() for letter in "ΓΔΘΛΞΠΣΥΦΨΩ"}
_MATH |= {f"{chr(0x2080 + digit)}": f"_{digit}" for digit in range(10)}
_MATH |= {raised: f"^{digit}" for digit, raised in enumerate("⁰¹²³⁴⁵⁶⁷⁸⁹")}
_MATH |= {
    "ϵ": r"\epsilon",
    "ϕ": r"\phi",
    "µ": r"\mu",
    "⁻": "^-",
    "\u2212": "-",
    "\u00d7": r"\times",
    "±": r"\pm",
    "·": r"\cdot",
    "°": r"^\circ",
    "≤": r"\leq",
    "≥": r"\geq",
    "≠": r"\neq",
    "≈": r"\approx",
    "∞": r"\infty",
    "∇": r"\nabla",
    "→": r"\rightarrow",
    "←": r"\leftarrow",
    "↑": r"\uparrow",
    "↓": r"\downarrow",
}
# The command for each combining accent.
_ACCENTS = dict(
    zip(
        "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327",
        "`'^~=u.\"rHvc",
        strict=True,
    )
)


def to_latex(text: str) -> str:
    pieces = []
    characters = unicodedata.normalize("NFC", printable(text))
    for is_known, same_kind in groupby(characters, lambda character: bool(_spelling(character))):
        piece = "".join(same_kind)
        pieces.append("".join(map(_spelling, piece)) if is_known else _by_engine(piece))
    escaped = re.sub(r"-(?=-)", "-{}", "".join(pieces))  # two hyphens would become a dash
    # After a row's \\, a [ or a * would be read as its argument.
    return "{}" + escaped if escaped.startswith(("[", "*")) else escaped


def _spelling(character: str) -> str:
    """The LaTeX for a character, or nothing if LaTeX's default fonts lack it."""
    if character.isascii() or character in _AS_THEY_ARE:
        return _TEXT.get(character, character)
    if character in _MATH:
        return f"${_MATH[character]}$"
    parts = unicodedata.normalize("NFD", character)
    letter, accent = parts[0], parts[1:]
    if letter.isascii() and letter.isalpha() and accent in _ACCENTS:
        dotless = "\\" + letter if letter in "ij" else letter
        return f"\\{_ACCENTS[accent]}{{{dotless}}}"
    return ""


def _by_engine(text: str) -> str:
    """Write the text itself for XeLaTeX and LuaLaTeX, and its code points for pdflatex."""
    code_points = " ".join(f"U+{ord(character):04X}" for character in text)
    return rf"{{\ifdefined\Umathcode {text}\else({code_points})\fi}}"
