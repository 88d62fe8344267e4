"""Pairwise coupling: class probabilities from the probabilities that the one-vs-one pairs estimate."""

import numpy as np
from scipy.special import expit, log_expit

from .._utils.typing import Floats, Mask
from .class_pairs import list_class_pairs

# Pairwise probabilities are clipped to at least this distance from 0 and from 1, as in libsvm.
_MIN_PAIR_PROBABILITY = 1e-7
# The lower bound on the solution of the linear system, which round-off can make negative.
_MIN_UNNORMALIZED_PROBABILITY = 1e-16


def couple_pairwise_probabilities(logits: Floats, is_present: Mask) -> Floats:
    """Return the log probability of each class, of shape (n_samples, n_classes).

    This is the second method of Wu, Lin and Weng (2004). With rᵢⱼ = P(class i | class i or j), the probabilities p
    minimize Σ (rⱼᵢpᵢ − rᵢⱼpⱼ)² = pᵀQp subject to Σp = 1, so they are proportional to Q⁻¹1.

    `logits`, of shape (n_samples, n_pairs), holds the log odds of each pair's first class. `is_present`, of shape
    (n_classes,), marks the classes that had training samples. The other classes get the probability 0.
    """
    first, second = list_class_pairs(len(is_present))
    logits = logits[:, is_present[first] & is_present[second]]
    sample_count = len(logits)
    class_count = int(is_present.sum())
    log_probabilities = np.full((sample_count, len(is_present)), -np.inf)
    if class_count == 2:
        log_probabilities[:, is_present] = log_expit(logits * [1, -1])
        return log_probabilities

    first, second = list_class_pairs(class_count)
    r = np.zeros((sample_count, class_count, class_count))
    r[:, first, second] = np.clip(expit(logits), _MIN_PAIR_PROBABILITY, 1 - _MIN_PAIR_PROBABILITY)
    r[:, second, first] = 1 - r[:, first, second]

    # Qᵢⱼ = −rᵢⱼrⱼᵢ and Qⱼⱼ = Σᵢ rᵢⱼ². Adding 1 to every entry makes Q positive definite, and changes pᵀQp only by a
    # constant where Σp = 1.
    Q = 1 - r * r.transpose(0, 2, 1)
    Q[:, range(class_count), range(class_count)] += np.einsum("nij,nij->nj", r, r)
    p = np.linalg.solve(Q, np.ones((sample_count, class_count, 1)))[..., 0]
    p = np.maximum(p, _MIN_UNNORMALIZED_PROBABILITY)
    log_probabilities[:, is_present] = np.log(p / p.sum(axis=1, keepdims=True))
    return log_probabilities
