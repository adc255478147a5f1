"""Exploration noise that is correlated in time."""

import numpy as np


def colored(white: np.ndarray, exponent: float) -> np.ndarray:
    """Filter unit normals along the first axis, so that their power falls as 1 / f^exponent.

    Each is still a unit normal, so an action keeps its probability (arXiv 2312.11091).
    """
    count = len(white)
    gains = np.maximum(abs(np.fft.fftfreq(count)), 1 / count) ** (-exponent / 2)
    gains = gains[: count // 2 + 1, None] / np.sqrt(np.mean(gains**2))
    return np.fft.irfft(np.fft.rfft(white, axis=0) * gains, count, axis=0)
