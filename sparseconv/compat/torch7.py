"""Torch7's argument order, which lists width before height."""

from .. import nn

__all__ = ["SpatialConvolutionLocal"]


class SpatialConvolutionLocal(nn.LocalConv2d):
    """`LocalConv2d`, whose `weight` is Torch7's [oH, oW, out, in, kH, kW]."""

    def __init__(
        self,
        nInputPlane: int,
        nOutputPlane: int,
        iW: int,
        iH: int,
        kW: int,
        kH: int,
        dW: int = 1,
        dH: int = 1,
        padW: int = 0,
        padH: int | None = None,
    ) -> None:
        padding = padW if padH is None else padH, padW
        super().__init__(nInputPlane, nOutputPlane, (iH, iW), (kH, kW), (dH, dW), padding)

    def reset(self, stdv: float | None = None) -> None:
        self.reset_parameters(stdv)
