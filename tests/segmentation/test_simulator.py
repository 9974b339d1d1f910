"""The lidar simulator."""

import numpy as np
import pytest
from scipy.interpolate import NearestNDInterpolator

from sparseconv.segmentation import synthetic
from sparseconv.segmentation.synthetic import shapes


def scene(seed=0, terrain="plain", covers=("bare",), density=2, side=60, **more):
    return synthetic.simulate(
        seed, terrain=terrain, covers=covers, density=density, side=side, **more
    )


def test_a_seed_gives_one_scene():
    first, again, other = (scene(seed, covers=["houses", "forest"]) for seed in (3, 3, 4))
    assert np.array_equal(first.points, again.points)
    assert all(np.array_equal(first.field(n), again.field(n)) for n in first.attributes)
    assert not np.array_equal(first.points[:100], other.points[:100])


@pytest.mark.parametrize("terrain", synthetic.TERRAINS)
def test_every_terrain_takes_every_cover(terrain):
    cloud = scene(1, terrain, synthetic.COVERS, 0.5, 200)
    number, total = cloud.field("return_number"), cloud.field("number_of_returns")
    assert np.isfinite(cloud.points).all() and abs(cloud.points[:, :2]).max() < 101
    assert ((number >= 1) & (number <= total)).all()
    assert {2} < set(cloud.labels()) <= {1, 2, 3, 4, 5, 6, 9, 14, 17}


@pytest.mark.parametrize("density", [0.5, 10, 100])
def test_the_density_is_of_pulses(density):
    side = (20_000 / density) ** 0.5
    pulses = [
        (scene(s, density=density, side=side).field("return_number") == 1).sum() for s in range(3)
    ]
    assert 0.9 < np.median(pulses) / 20_000 < 1.4  # An overlap adds some.


@pytest.mark.parametrize(("cover", "code"), [("forest", 5), ("old town", 6), ("towers", 6)])
def test_what_is_tall_stands_over_the_ground(cover, code):
    for seed in range(3):
        cloud = scene(seed, covers=[cover], side=150, density=1)
        points, codes = cloud.points, cloud.labels()
        ground = NearestNDInterpolator(points[codes == 2, :2], points[codes == 2, 2])
        tall = points[codes == code]
        assert np.median(tall[:, 2] - ground(tall[:, :2])) > 2.5


def test_the_ground_is_a_pulses_last_echo_and_leaves_are_often_not():
    clouds = [scene(seed, covers=["forest"]) for seed in range(4)]
    codes = np.concatenate([cloud.labels() for cloud in clouds])
    is_last = np.concatenate(
        [cloud.field("return_number") == cloud.field("number_of_returns") for cloud in clouds]
    )
    assert is_last[codes == 2].mean() > 0.95 and is_last[codes == 5].mean() < 0.8


def test_a_surround_is_wide_and_thin():
    is_inside = abs(scene(density=20, side=40, surround=True).points[:, :2]).max(1) < 20.5
    assert 0.1 < (~is_inside).sum() / (280**2 - 41**2) < 0.6


def test_a_ray_meets_a_gabled_roof_where_geometry_says():
    house = shapes.solids(x=[10], y=0, length=5, width=4, bottom=0, top=3, ridge=2, pitch=0.5)
    base = np.array([[10, 10, 10, 16], [0, 2, 8, 0]], np.float32)  # each ray's x and y at z = 0
    lean = np.array([[0, 0, 0, 0], [0, 0, -2, 0]], np.float32)
    enters, leaves, _ = shapes.through_solids(house.repeat(4), base, lean)
    assert enters[:2] == pytest.approx([5, 4], abs=1e-3)  # on the ridge, and half-way down
    assert enters[2] == pytest.approx(4.5, abs=1e-3)  # where y = 8 - 2z meets z = 5 + y / 2
    assert leaves[2] == pytest.approx(2, abs=1e-3) and not enters[3] > leaves[3]


@pytest.mark.parametrize(
    "wrong",
    [{"terrain": "moon"}, {"covers": "forest"}, {"density": 0}, {"side": 1e5}, {"seed": -1}],
)
def test_a_bad_argument_is_named(wrong):
    with pytest.raises(ValueError, match=next(iter(wrong))):
        scene(**wrong)
