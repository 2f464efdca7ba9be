"""Maps the source folders to packages. Everything else is in pyproject.toml."""

from setuptools import Distribution, find_packages, setup

# A top-level package named `patches` would collide with others in site-packages.
PATCHES = "mindspeed_tp_patches"


class DistributionWithData(Distribution):
    has_data = Distribution.has_data_files  # The name that editable installs ask by.


setup(
    distclass=DistributionWithData,
    packages=[
        *find_packages(include=["mindspeed_tp", "mindspeed_tp.*"]),
        PATCHES,
        *(f"{PATCHES}.{name}" for name in find_packages("patches")),
    ],
    package_dir={"mindspeed_tp": "mindspeed_tp", PATCHES: "patches"},
    # In a wheel, `purelib` lies beside `data`.
    data_files=[("../purelib", ["mindspeed_tp_autoload.pth"])],
    package_data={"mindspeed_tp": ["py.typed"], PATCHES: ["py.typed"]},
)
