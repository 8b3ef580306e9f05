"""Eigenvalues and invariant subspaces of the small matrix of a Krylov basis, in the order asked for."""

from collections.abc import Callable

import numpy as np

# For each value of `which`, a key that is least for the eigenvalue wanted most.
KEYS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "SR": lambda values: values.real,
    "LR": lambda values: -values.real,
    "LM": lambda values: -abs(values),
    "SI": lambda values: values.imag,
    "LI": lambda values: -values.imag,
}
_ROUNDING = 64 * np.finfo(float).eps


def ritz_pairs(square: np.ndarray, which: str, hermitian: bool) -> tuple[np.ndarray, np.ndarray]:
    """The eigenvalues, best first, and the unit eigenvectors in columns."""
    values, vectors = np.linalg.eigh(square) if hermitian else np.linalg.eig(square)
    if hermitian and which == "SR":
        return values, vectors
    order = np.argsort(KEYS[which](values), kind="stable")
    return values[order], vectors[:, order]


def _spanning_columns(square: np.ndarray, which: str, count: int) -> tuple[np.ndarray, list[int]]:
    """Columns that span the best ``count`` eigenvectors, and the places where they may be cut.

    A real matrix gets real columns, so a conjugate pair stays whole, and may add one column.
    """
    values, vectors = ritz_pairs(square, which, False)
    columns: list[np.ndarray] = []
    cuts: list[int] = []
    partners: list[complex] = []
    for value, vector in zip(values, vectors.T, strict=True):
        if value in partners:
            partners.remove(value)
            continue
        if np.iscomplexobj(square):
            columns.append(vector)
        elif value.imag == 0:
            columns.append(vector.real)
        else:
            columns += [vector.real, vector.imag]
            partners.append(value.conjugate())
        cuts.append(len(columns))
        if len(columns) >= count:
            break
    return np.stack(columns, 1), cuts


def schur_vectors(square: np.ndarray, which: str, hermitian: bool, count: int) -> np.ndarray:
    """Orthonormal columns for the invariant subspace of the best ``count`` eigenvalues, or of one more."""
    if hermitian:
        return ritz_pairs(square, which, True)[1][:, :count]
    # NumPy has no Schur form. Nearly parallel eigenvectors do not span their subspace accurately, so we keep
    # those that do, deflate them, and solve again for the rest.
    vectors = np.eye(len(square), dtype=square.dtype)
    rounding = _ROUNDING * np.linalg.norm(square)
    found = 0
    while found < count:
        rest = vectors[:, found:]
        block = rest.conj().T @ square @ rest
        columns, cuts = _spanning_columns(block, which, count - found)
        turn = np.linalg.qr(columns, "complete")[0]
        turned = abs(turn.conj().T @ block @ turn)
        accurate = (cut for cut in reversed(cuts) if turned[cut:, :cut].max(initial=0) <= rounding)
        vectors[:, found:] = rest @ turn
        found += next(accurate, cuts[0])
    return vectors[:, :found]


def separated(
    matrix: np.ndarray, values: np.ndarray, vectors: np.ndarray, error: float
) -> tuple[np.ndarray, np.ndarray]:
    """The Ritz pairs of an Arnoldi ``matrix``, with orthonormal vectors for each degenerate value.

    An ``error`` in the matrix makes such a value look defective, and its vectors parallel. Those of a value
    that is really defective are left so.
    """
    values, vectors = values.astype(complex), vectors.astype(complex)
    is_left = np.ones(len(values), bool)
    for value in values.copy():
        members = np.flatnonzero(is_left & (abs(values - value) <= 8 * error))
        is_left[members] = False
        if len(members) > 1:
            mean = values[members].mean()
            _, residuals, rows = np.linalg.svd(matrix - mean * np.eye(*matrix.shape))
            if residuals[-len(members)] <= 2 * error:
                values[members], vectors[:, members] = mean, rows[-len(members) :].conj().T
    return values, vectors
