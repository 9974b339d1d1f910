"""Labelling point clouds: the pieces behind `sparseconv train` and `sparseconv predict`."""

from . import augment
from .classes import Class
from .crops import Crops
from .evaluation import evaluate
from .folder import load, save
from .losses import lovasz_loss
from .metrics import Scores
from .model import Segmenter
from .prediction import predict, predict_file
from .settings import Settings
from .training import Training

__all__ = [
    "Class",
    "Crops",
    "Scores",
    "Segmenter",
    "Settings",
    "Training",
    "augment",
    "evaluate",
    "load",
    "lovasz_loss",
    "predict",
    "predict_file",
    "save",
]
