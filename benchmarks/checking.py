"""The time of `packlight check` on 10,000 and 100,000 small images, in class folders and in a table."""

import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from PIL import Image
from timing import seconds


def write(root: Path, count: int, has_table: bool) -> None:
    for number in range(count):
        file = root / ("images" if has_table else f"class{number % 100}") / f"{number}.png"
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.frombytes("RGB", (16, 16), os.urandom(768)).save(file)
    if has_table:
        (root / "labels.csv").write_text(
            "id,label\n" + "".join(f"{n},class{n % 100}\n" for n in range(count))
        )


if __name__ == "__main__":
    for has_table in (False, True):
        taken = []
        for count in (10_000, 100_000):
            with tempfile.TemporaryDirectory() as scratch:
                write(root := Path(scratch, "data"), count, has_table)
                command = [sys.executable, "-m", "packlight", "check", str(root)]
                uncached = {**os.environ, "XDG_CACHE_HOME": scratch}
                taken.append(
                    seconds(partial(subprocess.run, command, env=uncached, check=True, capture_output=True))
                )
        print(
            f"{'Table' if has_table else 'Folders'}: {taken[0]:.1f} s, {taken[1]:.1f} s, ratio "
            f"{taken[1] / taken[0]:.1f}"
        )
