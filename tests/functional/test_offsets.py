"""The lists of offsets that make windows of other shapes than a box."""

from sparseconv import functional


def test_offset_shapes():
    assert functional.cross_offsets(1, 2) == [(-1, 0), (0, -1), (0, 0), (0, 1), (1, 0)]
    assert [len(functional.ball_offsets(r)) for r in (0, 1, 2**0.5, 3**0.5, 2)] == [
        1,
        7,
        19,
        27,
        33,
    ]
