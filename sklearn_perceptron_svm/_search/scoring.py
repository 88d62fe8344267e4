"""Build and call the scorers of a search, and route metadata to the scorers, the splitter and the fits."""

import warnings
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from sklearn import get_config
from sklearn.base import BaseEstimator
from sklearn.metrics import check_scoring
from sklearn.utils.metadata_routing import (
    MetadataRequest,
    MetadataRouter,
    MethodMapping,
    get_routing_for_object,
    process_routing,
)

from .._utils.parameters import check_parameter
from .._utils.typing import Data

type Scorer = Callable[..., Any]  # called as scorer(estimator, X, y, **metadata)
type Metadata = dict[str, Any]  # keyword arguments, such as sample_weight

# The name of the metric in `cv_results_` if there is only one, as in "mean_test_score".
SINGLE_METRIC_NAME = "score"


def is_single_scorer(scoring: Any) -> bool:
    """Whether the parameter `scoring` specifies one scorer, and not a collection of them."""
    return scoring is None or isinstance(scoring, str) or callable(scoring)


def is_accuracy(scoring: Any) -> bool:
    """Whether the parameter `scoring` specifies accuracy as the only metric."""
    return scoring is None or (isinstance(scoring, str) and scoring == "accuracy")


def _normalize_scoring(scoring: Any) -> dict[str, Any]:
    """Validate the parameter `scoring`, and return it as a dict from metric name to a string, a callable or None."""
    if is_single_scorer(scoring):
        return {SINGLE_METRIC_NAME: scoring}

    has_string_names = isinstance(scoring, list | tuple | set | dict) and all(isinstance(name, str) for name in scoring)
    is_valid = has_string_names and 0 < len(set(scoring)) == len(scoring)
    expected = "a name, a callable, None, a list of distinct names, or a dict of scorers by name"
    check_parameter(is_valid, "scoring", scoring, expected)
    return scoring if isinstance(scoring, dict) else {name: name for name in scoring}


def build_scorers(scoring: Any) -> dict[str, Scorer]:
    """Return the scorers that the parameter `scoring` specifies, by metric name. None means accuracy."""
    return {
        name: check_scoring(scoring="accuracy" if specification is None else specification)
        for name, specification in _normalize_scoring(scoring).items()
    }


def call_scorer(
    name: str, scorer: Scorer, estimator: Any, X: Data, y: ArrayLike, metadata: Metadata
) -> dict[str, float]:
    """Call `scorer`, and return its result as `{name: score}`. A search's only scorer may return a dict of its own.

    Without metadata routing, a scorer that rejects `sample_weight` is called again without it, with a warning.
    """
    try:
        result = scorer(estimator, X, y, **metadata)
    except TypeError as error:
        if get_config()["enable_metadata_routing"] or not metadata or "sample_weight" not in str(error):
            raise
        warnings.warn("The scorer takes no sample_weight, so its scores are unweighted.", stacklevel=1)
        result = scorer(estimator, X, y)

    scores = result if isinstance(result, dict) and name == SINGLE_METRIC_NAME else {name: result}
    # The dtype kinds are boolean, signed integer, unsigned integer and floating point.
    if not all(np.size(score) == 1 and np.asarray(score).dtype.kind in "biuf" for score in scores.values()):
        raise ValueError(f"scoring must return a number, or a dict of numbers; got {result!r}.")
    return {metric: float(np.asarray(score).item()) for metric, score in scores.items()}


class RoutedMetadata(NamedTuple):
    """The metadata of one call of the search's `fit` or `score`, by consumer."""

    sample_weight: Any  # for `KernelSVC.fit`
    splitter: Metadata
    scorers: dict[str, Metadata]  # by metric name


def build_metadata_router(search: BaseEstimator) -> MetadataRouter:
    """Return a router that forwards metadata to the fits, the splitter and the scorers, as `GridSearchCV` does.

    The search has no inner estimator on which a user could call `set_fit_request` or `set_score_request`, so the
    requests that are set on the search itself apply to the fits and to the default scorer.
    """
    # Only `get_routing_for_object` applies automatic requests. On `search` it would call this function recursively,
    # so it gets a proxy that has the base class's `get_metadata_routing`.
    proxy = SimpleNamespace(get_metadata_routing=partial(BaseEstimator.get_metadata_routing, search))
    search_request = get_routing_for_object(proxy)

    owner = type(search).__name__
    estimator_request = MetadataRequest(owner=owner)
    estimator_request.fit.add_request(param="sample_weight", alias=search_request.fit.requests["sample_weight"])
    estimator_request.score.add_request(param="sample_weight", alias=search_request.score.requests["sample_weight"])
    scorers = {SINGLE_METRIC_NAME: estimator_request} if search.scoring is None else build_scorers(search.scoring)

    router = MetadataRouter(owner=owner)
    router.add(estimator=estimator_request, method_mapping=MethodMapping().add(caller="fit", callee="fit"))
    router.add(splitter=search.cv, method_mapping=MethodMapping().add(caller="fit", callee="split"))
    scorer_mapping = MethodMapping().add(caller="fit", callee="score").add(caller="score", callee="score")
    return router.add(**{f"scorer_{name}": scorer for name, scorer in scorers.items()}, method_mapping=scorer_mapping)


def route_metadata(search: BaseEstimator, method: str, metadata: Metadata) -> RoutedMetadata:
    """Distribute the `metadata` that was passed to the search's `method`, which is "fit" or "score".

    With metadata routing enabled, each consumer gets what it requests. Otherwise `groups` goes to the splitter,
    `sample_weight` goes to the fits and to every scorer, and any other name raises TypeError.
    """
    metadata = {name: value for name, value in metadata.items() if value is not None}
    metrics = _normalize_scoring(search.scoring)
    if get_config()["enable_metadata_routing"] and metadata:
        routed = process_routing(search, method, **metadata)
        return RoutedMetadata(
            sample_weight=routed["estimator"].get("fit", {}).get("sample_weight"),
            splitter=dict(routed["splitter"].get("split", {})),
            scorers={name: dict(routed[f"scorer_{name}"].get("score", {})) for name in metrics},
        )

    splitter_metadata = {}
    if method == "fit" and "groups" in metadata:
        splitter_metadata["groups"] = metadata.pop("groups")
    unexpected_names = sorted(metadata.keys() - {"sample_weight"})
    if unexpected_names:
        raise TypeError(
            f"{method} takes {unexpected_names} only after sklearn.set_config(enable_metadata_routing=True)."
        )
    return RoutedMetadata(metadata.get("sample_weight"), splitter_metadata, dict.fromkeys(metrics, metadata))
