"""Rehearsal, which keeps a fine-tuned aerial model from forgetting what its new data lacks.

Each step also takes crops of simulated scenes, on which the model must give the probabilities that
it gave before it was fine-tuned. This is distillation from that earlier model, the teacher.
"""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from ...io import PointCloud
from ..classes import UNCLASSIFIED, Class, to_labels
from ..data.clouds import CloudReader, ReadOptions
from ..evaluation.labels import Labels
from ..evaluation.metrics import Scores
from ..model.network import Segmenter
from ..prediction.inference import Predictor
from ..prediction.options import PredictOptions
from ..synthetic.simulation import SIMULATED_CLASSES, simulate
from .crops import Batch, augmented, batch_of
from .scenes import Part, Scene
from .settings import Settings
from .statistics import PART_POINTS

_STEPS_PER_SCENE, _SCENES = 3, 32  # A new scene is made this often, and this many are kept.
_PULSES, _DENSITIES = 60_000, (0.5, 30)  # of a scene
_CROP_POINTS = 4000  # A crop with fewer is widened.
_SCORED_SCENES = 12
_FIRST_SEED = 2**32  # The aerial model learnt from lower ones.


class Rehearsal:
    """`rehearsal[step]` is that step's batch, whose labels are the teacher's.

    Args:
        teacher: the model that is being fine-tuned, as it was.
        classes: those of the new model.
    """

    def __init__(
        self, teacher: Segmenter, classes: Sequence[Class], settings: Settings, rank: int
    ) -> None:
        self.teacher, self._settings, self._seed = teacher, settings, (settings.seed, rank)
        self._scene = lru_cache(_SCENES + 1)(self._new_scene)
        self._successors = _successors(teacher, classes)

    def __getitem__(self, step: int) -> Batch:
        random, settings = np.random.default_rng([*self._seed, 4, step]), self._settings
        newest = step // _STEPS_PER_SCENE + 1
        scenes = [*map(self._scene, range(max(0, newest - _SCENES), newest + 1))]
        counts = np.array([[len(rows) for rows in scene.rows] for scene in scenes])
        shares = (counts * counts.sum(0).clip(1) ** -0.6).ravel()  # Rare classes get more.
        crops = []
        for pair in random.choice(len(shares), settings.crops, p=shares / shares.sum()):
            scene, label = divmod(pair, counts.shape[1])
            cut, _ = scenes[scene].crop(label, settings.crop_size, _CROP_POINTS, random)
            crops.append(augmented(self.teacher, cut, settings, random))
        return batch_of(crops)

    def loss(self, scores: Tensor, batch: Batch) -> Tensor:
        """The divergence of the model's scores for a batch from the teacher's.

        It is averaged within each class first, so that a rare class is kept as well as the ground.
        """
        with torch.no_grad():
            targets = self.teacher(*batch[:3]).float().softmax(1)
        successors = self._successors.to(scores.device)
        # Old classes with one successor count as one, and those with none teach nothing.
        sets, merged = successors.unique(dim=0, return_inverse=True)
        targets = targets.new_zeros(len(targets), len(sets)).index_add_(1, merged, targets)
        targets, sets = targets[:, sets.any(1)], sets[sets.any(1)]
        logs = scores.float().log_softmax(1)
        logs = torch.stack([logs[:, members].logsumexp(1) for members in sets], 1)
        divergences = torch.nn.functional.kl_div(logs, targets, reduction="none").sum(1)
        weights = (targets * (targets.mean(0) + 0.02).rsqrt()).sum(1)
        return (divergences * weights).sum() / weights.sum().clamp(min=1e-6)

    def _new_scene(self, number: int) -> Scene:
        seed = [*self._seed, 5, number]
        cloud = _simulated(int(np.random.default_rng(seed).integers(2 * _FIRST_SEED, 2**62)))
        reading = ReadOptions(is_metric=True, units="m", noise=(), optional=self.teacher.attributes)
        reader = CloudReader(cloud, self.teacher.attributes, True, reading=reading)
        part = Part(self.teacher, reader, Labels(SIMULATED_CLASSES), PART_POINTS, seed)
        return Scene(self.teacher, part, self._settings, seed)


def simulated_scores(*models: Segmenter) -> list[Scores]:
    """Each model's, on scenes that no run learns from, which show what it has forgotten."""
    scenes = [_simulated(_FIRST_SEED + number) for number in range(_SCORED_SCENES)]
    results = [Scores(model.classes) for model in models]
    for model, scores in zip(models, results, strict=True):
        options = PredictOptions(units="m")
        predictor = Predictor(model, options)
        for scene in scenes:
            reader = CloudReader(scene, model.attributes, True, reading=options.reading(model))
            for part in predictor.label(reader):
                scores.add(to_labels(model.classes, part.records["code"]), part.labels)
    return results


def _simulated(seed: int) -> PointCloud:
    density = float(np.exp(np.random.default_rng([6, seed]).uniform(*np.log(_DENSITIES))))
    return simulate(seed, density=density, side=(_PULSES / density) ** 0.5)


def _successors(teacher: Segmenter, classes: Sequence[Class]) -> Tensor:
    """[old classes, new classes]: which classes the points of each old one may be given.

    That is the class of its name, or else of its code, or else of its fallback. A class that is new
    may also be taken from the unclassified, which is where its points were most likely put before.
    """
    names = {known.name: at for at, known in enumerate(classes)}
    codes = {code: at for at, known in enumerate(classes) for code in known.codes}
    found = {name: names.get(name, codes.get(own[0])) for name, own in teacher.classes}
    for name, extra in teacher.extra_classes.items():
        found[name] = found[extra.fallback] if found[name] is None else found[name]
    result = torch.tensor([[at == new for at in range(len(classes))] for new in found.values()])
    if (unclassified := codes.get(UNCLASSIFIED)) is not None:
        result[result[:, unclassified].clone()] |= ~result.any(0)
    return result
