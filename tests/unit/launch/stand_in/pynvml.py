"""A stand-in for NVIDIA's library. STAND_IN_CARDS has the cards, or the name of an error."""

import json
import os


class NVMLError(Exception):
    pass


class NVMLError_LibraryNotFound(NVMLError):
    pass


def _cards():
    return json.loads(os.environ["STAND_IN_CARDS"])


def nvmlInit():
    if isinstance(error := _cards(), str):
        raise globals().get(f"NVMLError_{error}", NVMLError)(error)


def nvmlShutdown():
    pass


def nvmlDeviceGetCount():
    return len(_cards())


def nvmlDeviceGetHandleByIndex(index):
    return _cards()[index]


def nvmlDeviceGetUUID(card):
    return card["uuid"]


def nvmlDeviceGetName(card):
    return card["name"]


def nvmlDeviceGetCudaComputeCapability(card):
    return tuple(card["capability"])
