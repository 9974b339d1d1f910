"""The network, its input features, and its files."""

from ...migrations.surveys import pickled_model_class
from .network import Segmenter as _Segmenter
from .spec import spec_of as _spec_of


def __getattr__(name: str) -> type:
    """Pickles from earlier releases look here for a class of each format version."""
    return pickled_model_class(name, _Segmenter, _spec_of)
