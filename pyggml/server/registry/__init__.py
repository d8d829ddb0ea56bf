"""The models of a server: which there are, and which of them are in memory.

catalogs.py   the models on offer: one that is given, several that are named, or all that are stored; start here
names.py      which model a request's `model` means
lending.py    lends a model to a request, loads it on first use, and unloads what nobody holds
room.py       what counts as short of memory, and which models have to go
sources.py    where a model's files are, and what their header says
loading.py    the options that all models share, and the one place where a model is made
"""

from pyggml.server.registry.catalogs import Registry
from pyggml.server.registry.loading import Loader
from pyggml.server.registry.room import Room

__all__ = ["Loader", "Registry", "Room"]
