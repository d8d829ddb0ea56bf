"""Prints the lowest versions that pyproject.toml allows of what users install, as requirements for pip."""

import tomllib
from pathlib import Path

project = tomllib.loads(Path("pyproject.toml").read_text("utf-8"))["project"]
extras = [project["optional-dependencies"][extra] for extra in ("server", "plot", "ray")]
for requirements in (project["dependencies"], *extras):
    for requirement in requirements:
        print(requirement.partition(",")[0].replace(">=", "=="))
