"""Prints what the project and all of its extras need, as a requirements file."""

from itertools import chain

from setuptools.config.pyprojecttoml import read_configuration

project = read_configuration("pyproject.toml", expand=False)["project"]
for requirement in chain(project["dependencies"], *project["optional-dependencies"].values()):
    if not requirement.startswith(project["name"]):
        print(requirement)
