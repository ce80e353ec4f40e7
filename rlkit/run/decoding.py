"""Text from the bytes of a file that an editor or a spreadsheet has saved."""

import math

import charset_normalizer


def decode_text(data: bytes) -> str | None:
    """Read UTF-8, UTF-16 or Windows-1252, without any byte order mark. Anything else gives None."""
    # The library judges encodings by how much the text looks like prose, which a table never does.
    # A sample of one character and no threshold leave it the first that decodes all the bytes.
    match = charset_normalizer.from_bytes(
        data,
        cp_isolation=["utf_8", "utf_16", "cp1252"],
        steps=1,
        chunk_size=1,
        threshold=math.inf,
        preemptive_behaviour=False,
    ).best()
    return None if match is None or "\0" in (text := str(match)) else text
