"""The arithmetic of the learned policy, on arrays by class and age bucket."""

import numpy as np

AGE_ENDS = [round(4 * 2 ** (age / 2)) for age in range(37)]
_WIDTHS = np.diff(AGE_ENDS, prepend=0)
# A cell follows its class and its age until it has seen about this many returns of its own.
_PRIOR_RETURNS = 8
# Nearby ages lend a cell their evidence, half as much for each bucket between.
_NEARBY = 0.5 ** abs(np.subtract.outer(range(len(AGE_ENDS)), range(len(AGE_ENDS))))
# The comparison with LRU has a half-life of 32 fits.
_LEAD_DECAY = 0.5 ** (1 / 32)
# The learned order has to win by this share of all reuse. A narrower lead is mostly chance.
_LEAD_MARGIN = 0.02


def fit_values(reused: np.ndarray, exposed: np.ndarray, pool: slice) -> np.ndarray:
    """Each cell's best ratio of hits to holding time. Counts are in typical returns.

    The classes in `pool` give the shape by age that a class with little data takes.
    """
    pooled, guess = [], 1 / AGE_ENDS[0]
    for hits, held in zip(reused[pool].sum(0).tolist(), exposed[pool].sum(0).tolist(), strict=True):
        pooled.append((hits + 0.25) / (held + 0.25 / guess))
        guess = max(pooled[-1] * 0.7, 1e-15)  # where nothing has been seen, older is worse
    scale = (reused.sum(1) + _PRIOR_RETURNS) / (exposed @ pooled + _PRIOR_RETURNS)
    prior = np.outer(scale, pooled)
    expected = exposed * prior
    rate = prior * (reused @ _NEARBY + _PRIOR_RETURNS) / (expected @ _NEARBY + _PRIOR_RETURNS)
    hazard = rate * _WIDTHS
    before = hazard.cumsum(1) - hazard
    # [class, age now, later age]: the chance of being used at the later age and no sooner.
    alive = np.triu(np.exp(np.clip(before[:, :, None] - before[:, None, :], -50, 0)))
    used = alive * -np.expm1(-hazard)[:, None, :]
    return (used.cumsum(2) / np.maximum((used / rate[:, None, :]).cumsum(2), 1e-300)).max(2)


class LruComparison:
    """Scores the learned order against LRU on traffic that it was not fitted to."""

    def __init__(self, capacity_tokens: int) -> None:
        self._capacity = capacity_tokens
        # By cell, how much more of it the learned order would keep than LRU would.
        self._extra_kept: np.ndarray | float = 0.0
        # The tokens that it has lately hit beyond LRU's, less the margin.
        self.lead = 0.0

    def update(self, reused: np.ndarray, waiting: np.ndarray, values: np.ndarray) -> None:
        """Scores the last fit by the tokens reused since, and notes what this one would keep."""
        gain = float((reused * (self._extra_kept - _LEAD_MARGIN)).sum())
        self.lead = self.lead * _LEAD_DECAY + gain
        # A cell counts as no better than a younger one, since tokens must survive that age first.
        order = np.argsort(-np.minimum.accumulate(values, axis=1), axis=None, kind="stable")
        kept = np.empty(values.size)
        kept[order] = self._kept(waiting.ravel()[order])
        self._extra_kept = kept.reshape(values.shape) - self._kept(waiting.sum(0))

    def _kept(self, tokens: np.ndarray) -> np.ndarray:
        """The share of each that fits, taking them in turn."""
        return np.clip((self._capacity - tokens.cumsum() + tokens) / np.maximum(tokens, 1), 0, 1)
