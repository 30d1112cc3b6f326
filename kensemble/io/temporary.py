"""A temporary directory for files that outlive the function that creates them."""

import shutil
import tempfile
import weakref
from pathlib import Path

from kensemble.exceptions import KensembleError


class ScratchDirectory:
    """A directory that is deleted when this object is garbage collected, or at exit."""

    def __init__(self) -> None:
        try:
            self.path = Path(tempfile.mkdtemp(prefix="kensemble-"))
        except OSError as error:
            raise KensembleError(f"cannot create a temporary directory: {error.strerror}") from None
        weakref.finalize(self, shutil.rmtree, self.path, ignore_errors=True)
