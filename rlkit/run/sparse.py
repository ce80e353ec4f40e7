"""Rows of flat actions without their zeros. A one-hot row of any width takes 7 or 8 bytes."""

from collections.abc import Iterator, Sequence

import numpy as np

# The row's width; then the number of entries in each row, and each entry's column and value.
SparseRows = tuple[int, np.ndarray, np.ndarray, np.ndarray]
_BLOCK_NUMBERS = 2**20


def sparse_rows(rows: np.ndarray) -> SparseRows:
    width, kept = rows.shape[1], (rows != 0) | np.signbit(rows)
    index_type = np.min_scalar_type(width)
    return width, kept.sum(1, index_type), kept.nonzero()[1].astype(index_type), rows[kept]


def join_rows(pieces: Sequence[SparseRows]) -> SparseRows:
    widths, counts, columns, values = zip(*pieces, strict=True)
    return widths[0], np.concatenate(counts), np.concatenate(columns), np.concatenate(values)


def dense_blocks(sparse: SparseRows) -> Iterator[np.ndarray]:
    """Give the rows with their zeros again, a few megabytes at a time."""
    width, all_counts, columns, values = sparse
    n_rows, first = max(1, _BLOCK_NUMBERS // width), 0
    for start in range(0, len(all_counts), n_rows):
        counts = all_counts[start : start + n_rows].astype(int)
        entries = slice(first, first := first + counts.sum())
        block = np.zeros((len(counts), width), values.dtype)
        block[np.arange(len(counts)).repeat(counts), columns[entries]] = values[entries]
        yield block
