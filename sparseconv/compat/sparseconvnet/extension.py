"""What scripts ask of `sparseconvnet.SCN`, the compiled extension."""


def is_cuda_build() -> bool:
    """The layers run on any device that torch has."""
    return True
