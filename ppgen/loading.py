"""`ppgen.load`: reading a saved fit or family."""

from typing import Any

from ppgen import storage
from ppgen.data.arguments import Program
from ppgen.families.conditional import ConditionalVAE
from ppgen.families.flow import Flow
from ppgen.families.gan import GAN
from ppgen.families.serialization import load_family
from ppgen.families.vae import VAE
from ppgen.locking import synchronized
from ppgen.results.fit import Fit

_FAMILIES = {family.stored_kind: family for family in (VAE, ConditionalVAE, Flow, GAN)}


@synchronized
def load(
    path: storage.FilePath,
    model: Program | None = None,
    guide: Any = None,
    *,
    data: Any = None,
    **modules: Any,
) -> Any:
    """Read a file that `save` wrote, onto the CPU. No code in the file is run.

    Args:
        path: A file of this format version or an earlier one.
        model: For a fit, the model that `ppgen.fit` was given.
        guide: For a fit, the guide that `ppgen.fit` was given. None for the automatic guide.
        data: For a fit, the data that `ppgen.fit` was given.
        **modules: For a family, new instances of your own modules, under the same argument names.

    Returns:
        The `Fit`, or the fitted family.

    Raises:
        BadFile: If the file is damaged, foreign or newer, or if its tensors do not match the program's.
    """
    kind, contents = storage.read(path)
    if kind == "Fit":
        if model is None or modules:
            raise TypeError(f"'{path}' holds a fit. Call ppgen.load(path, model, guide, data=data).")
        return Fit._restore(contents, model, guide, data)
    if kind not in _FAMILIES:
        raise storage.BadFile(f"'{path}' is a {kind}. Repeat the fit with checkpoint= to resume from it.")
    if model is not None or data is not None:
        raise TypeError(f"'{path}' holds a {kind}, which takes no model or data. Call ppgen.load(path).")
    return load_family(_FAMILIES[kind], contents, modules)
