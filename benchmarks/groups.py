"""Every section of the report, in order."""

from . import cases, linear_models, other_svms, probabilities, searches, solver
from .cases import StaticTable

MIN_RATIOS = {
    "GridSearchCV(KernelSVC)": 2.5,
    "KernelSVCCV": 6,
    "Other machines, fit of 2,000 rows and more": 2,
    "Perceptron": 1.2,
    "SigmoidNeuron, ridge": 1.2,
    "SigmoidNeuron, lasso": 1,
}


def configure_groups(groups, **settings):
    return [group._replace(min_ratio=MIN_RATIOS.get(group.name), **settings) for group in groups]


GROUPS = [
    *cases.GROUPS,
    *solver.GROUPS,
    StaticTable(
        "Log loss of the probabilities",
        "Held out, as the mean of three splits. Here the ratio is ours over SVC's, and lower is better. The targets "
        "are at most 0.9 for the geometric mean, and 1.05 for the worst.",
        probabilities.HEADER,
        probabilities.compute_table_rows,
        probabilities.CASES,
    ),
    *configure_groups(searches.GROUPS, limit=150),
    *configure_groups(other_svms.GROUPS),
    *configure_groups(linear_models.GROUPS, untuned=tuple(data.name for data in linear_models.UNTUNED)),
]
