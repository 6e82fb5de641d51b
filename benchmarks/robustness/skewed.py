"""`skewed.py FILE ARGUMENTS...` is `fededauth`, with a clock that is off by the double in FILE."""

import mmap
import struct
import sys
import time
from pathlib import Path

from fededauth.cli import main

if __name__ == "__main__":
    with Path(sys.argv.pop(1)).open("rb") as file:
        offset, true_time = mmap.mmap(file.fileno(), 8, access=mmap.ACCESS_READ), time.time
    time.time = lambda: true_time() + struct.unpack_from("d", offset)[0]
    main()
