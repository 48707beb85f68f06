"""The library's errors. docs/reference.md says what each leaves behind."""


class Error(RuntimeError):
    """Something failed while running."""


class Refusal(Error, ValueError):
    """The input is at fault: a bad file, option or tensor. Nothing has changed."""


class DoesNotFit(Refusal):
    """No plan fits the devices."""


class DeviceLost(Error):
    """A device or a link has failed. All work, present and future, ends with it."""


class QueueFull(Error):
    """As many requests wait as may. It can be tried again later."""


class Cancelled(Error):
    """The work was withdrawn before it finished."""


class DeadlineExceeded(Cancelled):
    """A request's time ran out before it finished."""


class StageError(Error):
    """A function that is a stage has raised what is in `__cause__`."""
