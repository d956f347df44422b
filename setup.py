"""Lists the packages: pyproject.toml cannot both discover some and relocate others."""

from setuptools import find_packages, setup

RELOCATED = {"omni_serve.configs": "configs", "omni_serve.stage_processors": "stage_processors"}

setup(
    packages=[*find_packages(include=["omni_serve*"]), *RELOCATED],
    package_dir={"omni_serve": "omni_serve", **RELOCATED},
)
