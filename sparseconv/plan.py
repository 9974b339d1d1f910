"""Building a model's rulebooks ahead of the model."""

from .derived import DERIVATIONS, rulebook_between
from .metadata import Metadata, family_of
from .tensor import SparseTensor, check_sparse


class RulebookPlan:
    """Which rulebooks a model builds, so that a loader worker can build them for other clouds.

    It holds no sites and no weights. The rulebooks travel with a tensor to the training process,
    and follow `pin_memory` and a move to a GPU. One that the plan lacks is built when it is needed.

    Args:
        example: a tensor that the model has been called on.
    """

    def __init__(self, example: SparseTensor) -> None:
        check_sparse("example", example)
        self._dimensions, self._family = example.metadata.dimensions, family_of(example.metadata)[1]
        if not self._family.links:
            raise ValueError(
                "example has no rulebooks yet; call the model on that very tensor first"
            )

    def __call__(self, x: SparseTensor) -> SparseTensor:
        """Builds the rulebooks in the metadata of `x`, and returns `x`."""
        check_sparse("the input", x)
        if x.metadata.dimensions != self._dimensions:
            raise ValueError(
                f"the plan is for {self._dimensions} dimensions, but the input has "
                f"{x.metadata.dimensions}"
            )
        members: list[Metadata] = [x.metadata]
        for member in self._family.members[1:]:
            kind, *arguments = member.origin
            members.append(DERIVATIONS[kind](members[member.parent], *arguments))
        for link in self._family.links:
            rulebook = rulebook_between(members[link.source], link.window, members[link.output])
            rulebook.tables()  # Without gradients, the reverse is built only when it is asked for.
        return x
