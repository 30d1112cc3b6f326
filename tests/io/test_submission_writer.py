"""The writer's threads keep the order of frames and the cause of a failure."""

import errno
import io
from itertools import pairwise

import numpy as np
import polars as pl
import pytest

from kensemble.io.writer import write_frames


def test_short_frames_are_written_after_preceding_long_frames():
    boundaries = np.cumsum([0, *[200_000, 1, 2] * 4]).tolist()
    frames = [pl.DataFrame({"id": np.arange(start, stop)}) for start, stop in pairwise(boundaries)]
    file = io.BytesIO()
    write_frames(file, "a.csv", frames)
    assert file.getvalue().decode().split() == ["id", *map(str, range(boundaries[-1]))]


def test_failed_write_keeps_its_errno():
    class FullFile(io.BytesIO):
        def write(self, data):
            raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(OSError) as exception_info:
        write_frames(FullFile(), "a.csv", [pl.DataFrame({"id": [1]})])
    assert exception_info.value.errno == errno.ENOSPC
