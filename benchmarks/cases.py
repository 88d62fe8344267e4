"""What is measured: groups of cases, each with our job first and then the peers'. Those of KernelSVC are here."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import NamedTuple

from sklearn.metrics.pairwise import rbf_kernel
from sklearn.svm import SVC, LinearSVC

from sklearn_perceptron_svm import KernelSVC

from . import jobs
from .datasets import WEAK_SIGNAL, Dataset

HAS_INTELEX = find_spec("sklearnex") is not None
UNTUNED = ("ijcnn1-12feat", "svmguide2", "heart_scale", "sonar")  # sets that were not used to tune for speed
HINGE = 'LinearSVC(loss="hinge")'


class Case(NamedTuple):
    """One row of a table. Each job takes a `Split`, and returns a `Measurement`."""

    data: Dataset
    setting: str
    jobs: dict[str, Callable]


class Comparison(NamedTuple):
    """A row of the summary: a group's ratios against one peer, or by default against the fastest."""

    peer: str | None
    target: float | None
    min_ratio: float | None = None


class Group(NamedTuple):
    """One section of the report."""

    name: str
    target: float | None  # for the geometric mean of the ratios
    objective: str  # the name of the objective that each cell shows, if any
    cases: list[Case]
    min_ratio: float | None = None  # the target for the worst case
    comparisons: tuple[Comparison, ...] = ()  # in place of `target` and `min_ratio`
    untuned: tuple[str, ...] = UNTUNED
    limit: float = 30  # seconds for a peer's job
    note: str = ""


class StaticTable(NamedTuple):
    """A section without times."""

    name: str
    note: str
    header: tuple[str, ...]
    tabulate: Callable  # from the cases to rows of cells
    cases: list


def make_intelex_svc(**parameters):
    from sklearnex.svm import SVC

    return SVC(**parameters)


def build_svm_case(data, job=jobs.time_svm_fit, arguments=(), peers=("SVC", "intelex"), **parameters):
    makers = {"ours": KernelSVC, "SVC": SVC, "intelex": make_intelex_svc}
    names = [name for name in peers if HAS_INTELEX or name != "intelex"] or ["SVC"]
    timed = {name: partial(job, partial(makers[name], **parameters), *arguments) for name in ["ours", *names]}
    displayed_parameters = {name: parameters[name] for name in ("kernel", "C", "gamma") if name in parameters}
    settings = [f"{name}={getattr(value, '__name__', value)}" for name, value in displayed_parameters.items()]
    return Case(data, ", ".join([*arguments[:1], *settings]), timed)


def build_linear_case(data, C, with_svc):
    makers = {
        "ours": partial(KernelSVC, kernel="linear"),
        HINGE: partial(LinearSVC, loss="hinge", random_state=0),
        "LinearSVC()": partial(LinearSVC, random_state=0),
    } | ({"SVC": partial(SVC, kernel="linear")} if with_svc else {})
    return Case(
        data,
        f"C={C}",
        {name: partial(jobs.time_linear_fit, partial(make_model, C=C)) for name, make_model in makers.items()},
    )


def build_start_up_case(is_first_run):
    ours = partial(jobs.time_start_up, "from sklearn_perceptron_svm import KernelSVC as M", is_first_run)
    timed = {"ours": ours, "SVC": partial(jobs.time_start_up, "from sklearn.svm import SVC as M", False)}
    return Case(select_unscaled("breast_cancer"), "", timed)


def select_unscaled(name, rows=None):
    return Dataset(name, rows, scaling="none")


# Where SVC takes over twice as long as scikit-learn-intelex, only the latter is timed, if it is installed.
BOTH = ("SVC", "intelex")
INTELEX = ("intelex",)
ONLY_SVC = ("SVC",)
RBF = [
    (Dataset("generated-narrow"), 10, BOTH),
    (Dataset("generated-wide"), 1, INTELEX),
    (Dataset("generated-classes"), 1, BOTH),
    (Dataset("svmguide1"), 1, BOTH),
    (Dataset("spambase"), 1, BOTH),
    (Dataset("spambase"), 100, BOTH),
    (Dataset("magic"), 1, INTELEX),
    (Dataset("magic"), 100, INTELEX),
    (Dataset("cod-rna", 30_000), 1, INTELEX),
    (Dataset("ijcnn1-12feat", 30_000), 10, BOTH),
    (Dataset("phishing"), 1, BOTH),
    (Dataset("phishing"), 100, BOTH),
    (Dataset("a9a", 15_000), 1, INTELEX),
    (Dataset("w8a", 20_000), 10, INTELEX),
    (Dataset("covtype-15k"), 100, BOTH),
    (Dataset("letter"), 10, BOTH),
    (Dataset("fashion-mnist", 10_000), 10, BOTH),
    (Dataset("fashion-mnist", 10_000, two_classes=True), 10, INTELEX),
    (Dataset("sms-spam"), 10, INTELEX),
    (Dataset("news20", 3000), 10, INTELEX),
    (Dataset("news20", 3000, two_classes=True), 10, INTELEX),
    (Dataset("news20"), 10, INTELEX),
    (Dataset("news20", two_classes=True), 10, INTELEX),
]
SMALL = [
    *((Dataset(name), 1) for name in ("iris", "wine", "breast_cancer", "digits", "heart_scale", "svmguide2", "dna")),
    (Dataset("sonar"), 10),
    (Dataset("pima"), 100),
    (Dataset("svmguide3"), 10),
    (Dataset("phishing", 1500), 1),
    (Dataset("letter", 1000), 10),
    (Dataset("covtype-15k", 1500), 10),
    (Dataset("fashion-mnist", 1000), 10),
]
LINEAR = [  # with C, and whether SVC takes under about a second
    (select_unscaled("breast_cancer"), 1, True),
    (Dataset("generated-narrow"), 1, False),
    *((Dataset(name), 1, True) for name in ("spambase", "phishing", "letter", "sms-spam")),
    (Dataset("magic"), 1, False),
    (Dataset("ijcnn1-12feat", 20_000), 1, False),
    (Dataset("a9a", 15_000), 1, False),
    (Dataset("fashion-mnist", 5000, two_classes=True), 1, False),
    (Dataset("news20", 3000), 1, False),
    (Dataset("news20", two_classes=True), 1, False),
    (Dataset("svmguide1"), 100, True),
    (Dataset("spambase"), 100, False),
    (select_unscaled("pima"), 1, False),
    (select_unscaled("svmguide1"), 1, True),
]
DIFFICULT = [
    (Dataset("generated-narrow", 2000), {"C": 1000, "gamma": 1}),
    (Dataset("spambase", 2000), {"C": 1000, "gamma": 1}),
    (Dataset("clouds-60x20"), {"kernel": rbf_kernel}),
    (Dataset("digits", scaling="pca"), {"kernel": "linear"}),
    (Dataset("digits", scaling="tiny"), {"kernel": "linear"}),
    (Dataset("spambase", scaling="tiny"), {"kernel": "linear"}),
]
CLOUDS = [Dataset("clouds-200x6"), Dataset("clouds-400x4"), Dataset("clouds-600x3")]
VARIED = [Dataset("generated-narrow", 5000), Dataset("spambase"), Dataset("phishing"), Dataset("letter", 8000)]
PREDICTED = [Dataset("digits"), *VARIED, Dataset("fashion-mnist", 2000), Dataset("a9a", 4000), Dataset("sms-spam")]
DUAL = "dual objective"

GROUPS = [
    Group(
        "RBF fit, 2,000 rows and more",
        8,
        DUAL,
        [build_svm_case(data, peers=peers, C=C) for data, C, peers in RBF],
        min_ratio=2.5,
    ),
    Group("RBF fit, under 2,000 rows", 1.3, DUAL, [build_svm_case(data, C=C) for data, C in SMALL], min_ratio=0.7),
    Group(
        "RBF fit, 100,000 × 20",
        15,
        DUAL,
        [build_svm_case(Dataset("generated-large", 100_000), peers=INTELEX)],
        limit=120 if HAS_INTELEX else 900,
        note="SVC takes minutes here, so it is timed only where scikit-learn-intelex is not installed.",
    ),
    Group(
        "Linear kernel",
        None,
        "primal objective",
        [build_linear_case(*settings) for settings in LINEAR],
        comparisons=(Comparison(HINGE, 2, 1), Comparison("LinearSVC()", None), Comparison("SVC", 10)),
        note="With more than two classes, LinearSVC fits one against the rest, so no objective is shown.",
    ),
    Group(
        "200 to 600 classes of 3 to 6 rows",
        None,
        DUAL,
        [build_svm_case(data, peers=ONLY_SVC, kernel=kernel) for kernel in ("rbf", "linear") for data in CLOUDS],
        comparisons=(Comparison("SVC", 0.5),),
    ),
    Group(
        "Awkward fits",
        None,
        DUAL,
        [build_svm_case(data, peers=ONLY_SVC, **parameters) for data, parameters in DIFFICULT],
        comparisons=(Comparison("SVC", 1, 1),),
        note="Large C with large gamma, a callable on 60 classes, and the linear kernel on columns of unlike sizes.",
    ),
    Group(
        "A rare class with little signal",
        None,
        DUAL,
        [build_svm_case(Dataset(name), peers=ONLY_SVC) for name in WEAK_SIGNAL],
        comparisons=(Comparison("SVC", None),),
        note="Thousands of rows lie near the margin. SVC stops at `tol`, and ours goes on to its usual violation.",
    ),
    Group(
        "Polynomial and sigmoid kernels",
        2,
        DUAL,
        [build_svm_case(data, kernel=kernel) for kernel in ("poly", "sigmoid") for data in VARIED],
    ),
    Group(
        "Precomputed kernel",
        1,
        DUAL,
        [build_svm_case(data, peers=ONLY_SVC, kernel="precomputed") for data in (Dataset("digits"), *VARIED)],
    ),
    Group(
        "Predicting 4,000 rows",
        2,
        "",
        [build_svm_case(data, jobs.time_method, ("predict", 4000), INTELEX) for data in PREDICTED]
        + [build_svm_case(data, jobs.time_method, ("decision_function", 4000), INTELEX) for data in PREDICTED[:3]],
    ),
    Group(
        "Predicting one row",
        1,
        "",
        [build_svm_case(data, jobs.time_method, ("predict", 1), ONLY_SVC) for data in PREDICTED],
    ),
    Group(
        "Fit with probabilities",
        5,
        "test log loss",
        [
            build_svm_case(data, jobs.time_probability_fit, peers=ONLY_SVC, probability=True, random_state=0)
            for data in (Dataset("svmguide1"), *VARIED, Dataset("digits"), Dataset("magic", 10_000))
        ],
    ),
    Group(
        "Start-up",
        1 / 1.5,
        "",
        [build_start_up_case(is_first_run=False)],
        note="A whole script that imports and fits. The target is at most 1.5 times the time of SVC's.",
    ),
    Group(
        "First run ever",
        1 / 8,
        "",
        [build_start_up_case(is_first_run=True)],
        note="The same script, with nothing compiled yet. The target is at most 8 times the time of SVC's.",
    ),
]
