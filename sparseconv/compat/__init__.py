"""Other libraries' interfaces and formats."""

from . import caffe, kaldi, torch7

__all__ = ["caffe", "kaldi", "torch7"]
