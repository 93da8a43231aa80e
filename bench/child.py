"""A process that measures one side of one workload, and prints lines of JSON."""

import json
import os
import re
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

POLL_S = 0.05

Line = dict[str, Any]


class Child:
    def __init__(self, command: list[str], environment: dict[str, str], folder: Path) -> None:
        # Files, because a full pipe would stop a child that nobody is listening to yet.
        files = Path(tempfile.mkdtemp(dir=folder))
        self.output, self.errors, self.lines_read = files / "output", files / "errors", 0
        with self.output.open("w") as output, self.errors.open("w") as errors:
            self.process = subprocess.Popen(
                command,
                bufsize=0,
                cwd=Path(__file__).parent,
                env={**os.environ, **environment},
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=errors,
            )
        self.started = time.monotonic()

    def running(self) -> bool:
        return self.process.poll() is None

    def new_lines(self) -> list[Line]:
        whole = self.output.read_text(errors="replace").split("\n")[:-1]
        new, self.lines_read = whole[self.lines_read :], len(whole)
        return [json.loads(line) for line in new if line.startswith('{"')]

    def results(self, deadline: float) -> Iterator[Line]:
        """Lets it go on, and gives each line as it comes. At the deadline it is killed."""
        if self.process.stdin is not None:
            with suppress(BrokenPipeError):
                self.process.stdin.write(b"\n")
        while self.running() and time.monotonic() < deadline:
            yield from self.new_lines()
            time.sleep(POLL_S)
        self.stop()
        yield from self.new_lines()

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()

    def complaints(self) -> str:
        return self.errors.read_text(errors="replace")[-1500:]

    def announced_params(self) -> int | None:
        """An example says how many parameters it trains in words, not in its JSON."""
        found = re.search(r"training (\d+) parameters", self.output.read_text(errors="replace"))
        return int(found[1]) if found else None
