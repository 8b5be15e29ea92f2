"""Facts about Paddle's versions."""

import functools

from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

OLDEST_SUPPORTED = "3.2"
RELEASES = ("3.2.0", "3.2.1", "3.2.2", "3.3.0", "3.3.1")
"""The releases on which the known bugs' versions were measured."""
_SOURCE_BUILD = "0.0.0"
_NEWER_THAN_ANY_RELEASE = "999"


@functools.cache
def is_within(version: str, versions: str) -> bool:
    """Return whether `version` is in a range such as ">=3.2,<3.4".

    A build from source reports 0.0.0 or no number, and counts as newer than every release. A
    pre-release counts as its release.
    """
    try:
        release = Version(version).base_version
    except InvalidVersion:
        release = _SOURCE_BUILD
    if release == _SOURCE_BUILD:
        release = _NEWER_THAN_ANY_RELEASE
    return release in SpecifierSet(versions)


def is_supported(version: str) -> bool:
    return is_within(version, f">={OLDEST_SUPPORTED}")


def scaler_works_with_numpy_2_4(version: str) -> bool:
    return is_within(version, ">3.3.1")


def sgd_takes_fp32_gradient(version: str) -> bool:
    """Return whether CUDA's SGD kernel accepts an fp32 gradient for a half parameter."""
    return is_within(version, ">=3.4")
