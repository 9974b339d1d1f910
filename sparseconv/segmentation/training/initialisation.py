"""Initialising the model that a run starts from."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch

from ...io import fields
from ...notices import notice
from ..classes import MAX_CLASSES, UNCLASSIFIED, Class, ExtraClass, classes_found
from ..data.clouds import Cloud, CloudReader, ReadOptions
from ..model.network import CHANNELS, Segmenter, ordered
from ..model.spec import CURRENT, FAR_CONTEXT
from ..model.store import load
from .settings import Settings
from .statistics import DatasetStatistics, learnable, reading_of

_TAUGHT_POINTS = 500
_HANDICAP = 1.0  # A class that is split from another starts with a score this much lower.


def new_model(clouds: Sequence[Cloud], settings: Settings) -> tuple[Segmenter, DatasetStatistics]:
    """A seeded model for these clouds, with the weights of `settings.init` if there is one."""
    start = None if settings.init is None else load(settings.init)
    if settings.rehearsal and not (start and start.spec.coarse_branch):
        raise ValueError("`rehearsal=` is for fine-tuning the aerial model, or one made from it")
    inherited: Mapping[str, ExtraClass] = {}
    if start is not None:
        inherited = {} if settings.classes else start.extra_classes
        settings = _fine_tuning_settings(settings, start)
    elif clouds and settings.attributes:
        settings = _with_colours_unpacked(settings, clouds[0])
    if settings.any_of and settings.classes is None:
        raise ValueError("any_of names classes, so give them with `classes=` or `init=`")
    spec = FAR_CONTEXT if settings.far_context else CURRENT
    core = settings.classes and [known for known in settings.classes if known.name not in inherited]
    reading = reading_of(settings, spec if start is None else start.spec, core)
    statistics = DatasetStatistics(clouds, settings, settings.attributes, reading)
    # A code that is rare enough to be missing from the sample gets its class too.
    every = statistics.every_code() if settings.classes is None else statistics.codes
    codes = learnable(every, settings, statistics.is_las)
    if settings.classes is None and not 2 <= len(codes) <= MAX_CLASSES:
        found = f"only code {codes[0]}" if len(codes) == 1 else f"{len(codes)} codes"
        raise ValueError(f"the training points have {found}; training needs labelled files")
    classes = settings.classes or classes_found(codes, statistics.is_las)
    if (
        start
        and settings.voxel_size
        and not math.isclose(statistics.voxel_size, start.voxel_size, rel_tol=1e-4)
    ):
        raise ValueError(
            f"{settings.init} has voxel_size {start.voxel_size}, which fine-tuning keeps"
        )

    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(settings.seed)
        if start is not None:
            extras = _extra_classes(inherited, classes, statistics)
            return _inheriting(start, classes, extras, statistics), statistics
        attributes = statistics.attributes if settings.attributes is None else settings.attributes
        shape = classes, statistics.voxel_size, settings.channels or CHANNELS, attributes
        ranges, density, version = statistics.ranges, statistics.density, spec.format_version
        return Segmenter(*shape, ranges=ranges, density=density, format_version=version), statistics


def _with_colours_unpacked(settings: Settings, cloud: Cloud) -> Settings:
    """A field that packs three colours into one number is three attributes."""
    packed = CloudReader(cloud, (), reading=ReadOptions(columns=settings.columns)).packed
    attributes: list[str] = []
    for name in settings.attributes or ():
        attributes += fields.COLOURS if packed and fields.find([packed], name) else [name]
    return dataclasses.replace(settings, attributes=attributes)


def _fine_tuning_settings(settings: Settings, start: Segmenter) -> Settings:
    """The settings, completed with those that fine-tuning inherits from the model."""
    fixed = {name: getattr(start, name) for name in ("channels", "attributes")}
    fixed["far_context"] = start.spec.far_context
    for name, value in fixed.items():
        given = getattr(settings, name)
        given = ordered(given) if name == "attributes" and given is not None else given
        if given is not None and not np.array_equal(given, value):
            raise ValueError(f"{settings.init} has {name} {value}, which fine-tuning keeps")
    dropped = {*settings.ignore, *settings.exclude}
    inherited = [
        Class(name, kept)
        for name, codes in start.classes
        if (kept := tuple(code for code in codes if code not in dropped))
    ]
    # An extra class goes with its fallback, since it could no longer be left out.
    gone = {name for name, _ in start.classes} - {name for name, _ in inherited}
    gone |= {name for name, extra in start.extra_classes.items() if extra.fallback in gone}
    inherited = [known for known in inherited if known.name not in gone]
    named = [name for name, _ in settings.classes or inherited]
    usual = [name for name, extra in start.extra_classes.items() if extra.by_default]
    if lost := [name for name in usual if name not in named]:
        notice(f"The new model will not have these classes: {', '.join(lost)}; see `classes=`")
    written = {name: codes[0] for name, codes in start.classes}
    for name, (code, *_) in () if settings.classes else inherited:
        if code != written[name]:
            notice(
                f"Without its code {written[name]}, the class {name} will be written as {code}; "
                "`classes=` can name others"
            )
    return dataclasses.replace(settings, **fixed, classes=settings.classes or inherited)


def _extra_classes(
    inherited: Mapping[str, ExtraClass], classes: Sequence[Class], statistics: DatasetStatistics
) -> dict[str, ExtraClass]:
    """Those that the new model has. One that the files teach is then written by default."""
    return {
        name: extra._replace(by_default=True)
        if sum(statistics.codes[code] for code in codes) >= _TAUGHT_POINTS
        else extra
        for name, codes in classes
        if (extra := inherited.get(name))
    }


@torch.no_grad()
def _inheriting(
    start: Segmenter,
    classes: Sequence[Class],
    extras: dict[str, ExtraClass],
    statistics: DatasetStatistics,
) -> Segmenter:
    """A copy of the model with these classes.

    In its last layer, each class starts from the old one with its name, or else with one of its
    codes, or else from the one with code 1. A random row would take far longer to catch up.
    """
    shape = classes, start.voxel_size, start.channels, start.attributes
    density, version = statistics.density if start.spec.is_metric else None, start.format_version
    if density and start.density and start.spec.coarse_branch:
        # Rehearsal preserves the old range of densities, so the two ranges are joined.
        density = [min(*density, *start.density), max(*density, *start.density)]
    model = Segmenter(
        *shape, ranges=start.ranges, density=density, format_version=version, extra_classes=extras
    )
    last = f"head.{len(start.head) - 1}."
    shared = {name: each for name, each in start.state_dict().items() if not name.startswith(last)}
    model.load_state_dict(shared, strict=False)
    old, new = start.head[-1].state_dict(), model.head[-1].state_dict()
    names = [name for name, _ in classes]
    for row, (name, codes) in enumerate(classes):
        sources = [at for at, each in enumerate(start.classes) if each.name == name]
        for code in *codes, UNCLASSIFIED:
            sources += [at for at, each in enumerate(start.classes) if code in each.codes]
        if sources:
            source, (written, *_) = start.classes[sources[0]]
            new["weight"][row] = old["weight"][sources[0]]
            is_split = source != name and (source in names or written not in codes)
            new["bias"][row] = old["bias"][sources[0]] - _HANDICAP * is_split
    return model
