"""The model architectures. Each file here holds a whole family, and registers it when it is imported.

Start at llama.py, the plain transformer. The other files say how they differ, and qwen3.py is the shortest.
docs/adding-a-model.md shows how to add one.
"""

import importlib
import pkgutil
from collections.abc import Callable, Mapping

from pyggml import nn

__all__ = ["register", "register_tower"]

ARCHITECTURES: dict[str, type[nn.Transformer | nn.DraftHead]] = {}  # by GGUF's general.architecture
CHECKPOINTS: dict[str, tuple[str, type[nn.Checkpoint]]] = {}  # by model_type: the architecture, and the translation
UPGRADES: dict[str, Callable[[nn.ModelFiles], nn.ModelFiles]] = {}
TOWERS: dict[str, type[nn.Tower]] = {}  # by GGUF's clip.projector_type
TOWER_CHECKPOINTS: dict[str, tuple[str, type[nn.TowerCheckpoint]]] = {}  # by model_type, as above
INNER_TOWERS: dict[str, Callable[[nn.ModelFiles], nn.ModelFiles]] = {}  # by the model's general.architecture


def register(
    name: str,
    architecture: type[nn.Transformer | nn.DraftHead],
    *,
    checkpoints: Mapping[str, type[nn.Checkpoint]] | None = None,
    upgrade: Callable[[nn.ModelFiles], nn.ModelFiles] | None = None,
) -> None:
    """From now on, loads files whose `general.architecture` is `name` with this subclass of `nn.Transformer`.

    `checkpoints` has a subclass of `nn.Checkpoint` for each `model_type` that translates to it. `upgrade` brings files
    in an older or another converter's layout up to date. Registering a name again replaces only what is given.
    A draft head that comes in a file of its own is a subclass of `nn.DraftHead` instead.
    """
    is_network = isinstance(architecture, type) and issubclass(architecture, nn.Transformer | nn.DraftHead)
    if not (isinstance(name, str) and is_network):
        raise TypeError(f"register takes a name and a subclass of nn.Transformer, not {name!r} and {architecture!r}")
    checkpoints = dict(checkpoints or {})
    if not all(isinstance(value, type) and issubclass(value, nn.Checkpoint) for value in checkpoints.values()):
        raise TypeError(f"checkpoints maps each model_type to a subclass of nn.Checkpoint, unlike {checkpoints!r}")
    ARCHITECTURES[name] = architecture
    CHECKPOINTS.update({model_type: (name, translation) for model_type, translation in checkpoints.items()})
    if upgrade:
        UPGRADES[name] = upgrade


def register_tower(
    projector_type: str,
    tower: type[nn.Tower],
    *,
    checkpoints: Mapping[str, type[nn.TowerCheckpoint]] | None = None,
    inside: Mapping[str, Callable[[nn.ModelFiles], nn.ModelFiles]] | None = None,
) -> None:
    """From now on, loads mmproj files whose `clip.projector_type` is that with this subclass of `nn.Tower`.

    `checkpoints` has a subclass of `nn.TowerCheckpoint` for each `model_type` that holds such a tower. `inside` is for
    files that hold both model and tower, as Ollama's do: for each architecture, what makes an mmproj of such a file.
    """
    if not (isinstance(projector_type, str) and isinstance(tower, type) and issubclass(tower, nn.Tower)):
        raise TypeError(f"register_tower takes a name and a subclass of nn.Tower, not {projector_type!r} and {tower!r}")
    TOWERS[projector_type] = tower
    for model_type, translation in (checkpoints or {}).items():
        TOWER_CHECKPOINTS[model_type] = projector_type, translation
    INNER_TOWERS.update(inside or {})


for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
