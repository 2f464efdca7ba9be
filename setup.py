"""Maps the source folders to packages. Everything else is in pyproject.toml."""

from setuptools import find_packages, setup

# A top-level package named `patches` would collide with others in site-packages.
PATCHES = "mindspeed_tp_patches"

setup(
    packages=[
        *find_packages(include=["mindspeed_tp", "mindspeed_tp.*"]),
        PATCHES,
        *(f"{PATCHES}.{name}" for name in find_packages("patches")),
    ],
    package_dir={"mindspeed_tp": "mindspeed_tp", PATCHES: "patches"},
    package_data={"mindspeed_tp": ["py.typed"], PATCHES: ["py.typed"]},
)
