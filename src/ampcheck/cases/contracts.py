"""The contracts whose subject is not in every supported Paddle."""

from packaging.version import Version

NO_ERROR = "no error"
"""What the claim that an experiment runs wants, where it got an exception."""
_FIRST_RELEASE = {
    "amp-queries": "3.3.0",
    "fully-sharded": "3.3.1",
    "fused-accumulation": "3.3.1",
    "fused-replicas": "3.3.1",
}


def why_absent(experiment: str, version: str) -> str | None:
    """A build from source calls itself 0.0.0, and counts as the newest."""
    first, release = _FIRST_RELEASE.get(experiment, "0"), Version(version).release
    if any(release) and release < Version(first).release:
        return f"{experiment} needs Paddle {first} or later"
    return None
