"""Short hashes, by which equal things are recognised."""

import hashlib
import json
from typing import Any

import numpy as np


def digest(content: bytes | memoryview) -> str:
    return hashlib.sha256(content).hexdigest()[:24]


def json_digest(value: Any) -> str:
    return digest(json.dumps(value, sort_keys=True).encode())


def array_digest(array: Any) -> str:
    array = np.asarray(array)
    return json_digest([array.shape, str(array.dtype), digest(array.tobytes())])
