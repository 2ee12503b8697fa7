"""Log posterior probabilities from the scores of a rule, on the host."""

import numpy as np
from jaxtyping import Float

from jaxdiscrim._rules.rules import ABSENT_CLASS_SCORE


def normalize_log_scores(scores: Float[np.ndarray, "*rows c"]) -> Float[np.ndarray, "*rows c"]:
    """The log softmax, which is minus infinity for a class that is never predicted."""
    scores = np.where(scores <= ABSENT_CLASS_SCORE / 2, -np.inf, scores)
    scores -= scores.max(axis=-1, keepdims=True)
    return scores - np.log(np.exp(scores).sum(axis=-1, keepdims=True))
