"""The perceptron, the sigmoid neuron and the kernel SVM as scikit-learn estimators."""

from importlib import import_module
from types import ModuleType

from . import theory
from .comparison import compare_with_svc
from .export import to_sklearn
from .nu_svc import KernelNuSVC
from .one_class import KernelOneClassSVM
from .perceptron import Perceptron
from .sigmoid_neuron import SigmoidNeuron
from .svm import KernelSVC
from .svm_cv import KernelSVCCV
from .svr import KernelNuSVR, KernelSVR

__all__ = [
    "KernelNuSVC",
    "KernelNuSVR",
    "KernelOneClassSVM",
    "KernelSVC",
    "KernelSVCCV",
    "KernelSVR",
    "Perceptron",
    "SigmoidNeuron",
    "compare_with_svc",
    "theory",
    "to_sklearn",
]


def __getattr__(name: str) -> ModuleType:
    if name == "plotting":  # It needs matplotlib, which is optional, so it is imported on first use.
        return import_module(".plotting", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
