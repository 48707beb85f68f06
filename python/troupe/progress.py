"""One line that is written over, in a terminal or a notebook."""

import logging
import sys
import time

from troupe.results import Evaluation

WIDTH = 24
SECONDS_BETWEEN = 0.1


def is_notebook() -> bool:
    return "ipykernel" in sys.modules


class ProgressBar:
    def __init__(self, is_wanted: bool | None) -> None:
        self.is_shown = sys.stderr.isatty() or is_notebook() if is_wanted is None else is_wanted
        self.started = time.monotonic()
        self.shown = -SECONDS_BETWEEN
        self.line = ""

    def stepped(self, done: int, count: int | None, loss: float) -> None:
        seconds = time.monotonic() - self.started
        if not self.is_shown or (seconds - self.shown < SECONDS_BETWEEN and done != count):
            return
        self.shown = seconds
        place = (
            f"[{'#' * (WIDTH * done // count):.<{WIDTH}}] step {done} of {count}" if count else f"step {done}"
        )
        self.line = f"{place}  loss {loss:.4f}  {seconds:.0f} s".ljust(len(self.line))
        print(f"\r{self.line}", end="", file=sys.stderr, flush=True)

    def evaluated(self, evaluation: Evaluation) -> None:
        self.finish()
        logging.getLogger("troupe").info("%s", evaluation)
        if self.is_shown:
            print(evaluation, file=sys.stderr)

    def finish(self) -> None:
        if self.line:
            print(file=sys.stderr)
        self.line = ""
