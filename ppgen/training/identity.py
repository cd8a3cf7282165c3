"""The values that a checkpoint, or another process, must share with a run."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from ppgen.program.fingerprint import Fingerprint, find_changed_site
from ppgen.storage import compute_checksum
from ppgen.training.annealing import KLSchedule
from ppgen.training.options import Options
from ppgen.training.user_optimizer import describe_settings, make_pyro_optimizer

_DENSITY = "density"


@dataclass(frozen=True)
class RunIdentity:
    """The inputs that determine the result of one stage. Their names are stored, and appear in errors."""

    options: Options
    #: The tensors to checksum, under names such as "data" and "validation data".
    datasets: Mapping[str, Iterable[Tensor]]
    #: Further values that `storage` can write.
    values: Mapping[str, Any] = field(default_factory=dict)
    #: The trained tensors by name. Their shapes and optimizer settings count; their values do not.
    parameters: Mapping[str, Tensor] = field(default_factory=dict)
    #: Evaluates the model, for a stage that stores no snapshot of it.
    compute_density: Callable[[], Fingerprint] | None = None

    def describe_shared_options(self) -> dict[str, Any]:
        """Return the options that all stages of a run share. A stage may set its own `steps` and `lr`."""
        options = self.options
        names = ("epochs", "batch_size", "seed", "precision")
        kl = None if options.kl_weight is None else KLSchedule(options.kl_weight)
        constructor = getattr(options.optimizer, "pt_optim_constructor", options.optimizer)
        arguments = (getattr(options.optimizer, name, None) for name in ("pt_optim_args", "pt_clip_args"))
        return {name: getattr(options, name) for name in names} | {
            "kl_weight": kl and (kl.warm_up_steps, kl.final_weight, kl.get_weights(0, 10).tolist()),
            "optimizer": repr(
                [getattr(constructor, "__name__", None), *(a for a in arguments if not callable(a))]
            ),
        }

    def describe(self) -> dict[str, Any]:
        """Return the whole identity as storable values by name. This reads every dataset."""
        optimizer = make_pyro_optimizer(self.options.optimizer, self.options.lr)
        trained = {name: tensor for name, tensor in self.parameters.items() if tensor.requires_grad}
        return {
            "steps": self.options.steps,
            "lr": self.options.lr,
            **self.describe_shared_options(),
            **{name: compute_checksum(tensors) for name, tensors in self.datasets.items()},
            **self.values,
            **({_DENSITY: self.compute_density()} if self.compute_density else {}),
            "parameters": {name: tuple(tensor.shape) for name, tensor in self.parameters.items()},
            "optimizer settings": optimizer
            and {n: describe_settings(optimizer, p) for n, p in trained.items()},
        }


def find_difference(first: Mapping[str, Any], second: Mapping[str, Any]) -> str | None:
    """Compare two identities on the names that both have, as an older checkpoint has fewer.

    Args:
        first: A described identity.
        second: Another.

    Returns:
        The first name whose values differ, or the site whose density does, or None.
    """
    for name in (name for name in first if name in second):
        if name != _DENSITY and first[name] != second[name]:
            return name
        if name == _DENSITY and (site := find_changed_site(second[name], first[name])):
            return f"the model, at site '{site}'"
    return None
