"""What a Pipeline and a Generator share: requests whose results come later."""

import asyncio
import concurrent.futures
import contextlib
import itertools
import pathlib
import threading
import weakref
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any, Generic, Self, TypeVar

from troupe import _native
from troupe.errors import DeviceLost, Refusal
from troupe.model import functions_of
from troupe.options import Devices, Path
from troupe.results import framed

Result = TypeVar("Result")
Native = TypeVar("Native", _native.Pipeline, _native.Generator)


class Future(concurrent.futures.Future[Result]):
    """A coroutine may await it too. Cancelling it withdraws the request, even one that has begun."""

    def __init__(self) -> None:
        super().__init__()
        # Or `wait` and `as_completed` would never hear of it.
        self.add_done_callback(lambda done: done.cancelled() and done.set_running_or_notify_cancel())

    def __await__(self) -> Generator[Any, None, Result]:
        return asyncio.wrap_future(self).__await__()


def interruptibly(work: Callable[[], Result]) -> Result:
    """Ctrl-C reaches Python only outside the library, so the work is done, and goes on, in another thread."""
    if threading.current_thread() is not threading.main_thread() or not threading.main_thread().is_alive():
        return work()  # No Ctrl-C comes here, and at exit no thread can start.
    worker = concurrent.futures.ThreadPoolExecutor(1, "troupe")
    try:
        return worker.submit(work).result()
    finally:
        worker.shutdown(wait=False)


@dataclass(frozen=True)
class Request:
    owner: object  # A job lives for as long as it owes anything.
    future: Future[Any]
    convert: Callable[[Any], Any]
    on_token: Callable[[Any], None] | None

    def hear(self, event: _native.Event) -> None:
        with contextlib.suppress(concurrent.futures.InvalidStateError):  # It has been cancelled.
            try:
                if event.is_last:
                    self.future.set_result(self.convert(event.value()))
                elif self.on_token is not None and not self.future.done():
                    self.on_token(event.value())
            except Exception as error:
                self.future.set_exception(error)


class Dispatcher:
    """Hands the library's events to their requests, on a thread of its own."""

    def __init__(self) -> None:
        self.events = _native.Events()
        self.requests: dict[int, Request] = {}
        self.numbers = itertools.count()
        self.failure: str | None = None
        self.thread = threading.Thread(target=self.run, name="troupe results", daemon=True)
        self.thread.start()

    def run(self) -> None:
        while self.deliver(self.events.take()):
            pass

    def deliver(self, events: list[_native.Event]) -> bool:
        for event in events:
            request = self.requests.pop(event.request) if event.is_last else self.requests[event.request]
            request.hear(event)
            if (
                event.is_last
                and not request.future.cancelled()
                and isinstance(error := request.future.exception(), DeviceLost)
            ):
                self.failure = str(error)
        return bool(events)

    def cancel_all(self) -> None:
        for request in list(self.requests.values()):
            request.future.cancel()

    def close_after(self, job: _native.Pipeline | _native.Generator) -> None:
        try:
            job.close()
        finally:
            self.events.close()
            if threading.current_thread() is not self.thread:
                self.thread.join()

    def abandon(self, job: _native.Pipeline | _native.Generator) -> None:
        self.cancel_all()
        self.close_after(job)


class Job(Generic[Native]):
    def __init__(self, job: Native, page: Path | None, model: object) -> None:
        self._job: Native = job
        self._functions = functions_of(model)
        self._page = page
        self._dispatcher = Dispatcher()
        self._finalizer: weakref.finalize[..., Any] = weakref.finalize(self, self._dispatcher.abandon, job)

    @property
    def failure(self) -> str | None:
        """Why it can take no more requests, once one has met a lost device."""
        return self._dispatcher.failure

    def set_devices(self, devices: Devices) -> None:
        """Goes over to these devices, with no request lost."""
        interruptibly(lambda: self._job.set_devices(devices))

    def close(self) -> None:
        """Finishes the requests that it has, writes the options' files, and frees the devices."""
        if threading.current_thread() is self._dispatcher.thread:
            raise Refusal("a callback cannot close its job, which waits for the callbacks")
        if self._finalizer.detach() is None:
            return
        try:
            interruptibly(lambda: self._dispatcher.close_after(self._job))
        except KeyboardInterrupt:
            self._dispatcher.cancel_all()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is not None:
            self._dispatcher.cancel_all()
        self.close()

    def _repr_html_(self) -> str | None:
        """The page of the option `html`, which closing writes."""
        if self._page is None or self._finalizer.alive:
            return None
        return framed(pathlib.Path(self._page).read_text(encoding="utf-8"))

    def _start(
        self,
        submit: Callable[[_native.Events, int, _native.Stop], None],
        convert: Callable[[Any], Result],
        on_token: Callable[[Any], None] | None = None,
    ) -> Future[Result]:
        future, stop, number = Future[Result](), _native.Stop(), next(self._dispatcher.numbers)
        future.add_done_callback(lambda _: stop.request())
        self._dispatcher.requests[number] = Request(self, future, convert, on_token)
        try:
            submit(self._dispatcher.events, number, stop)
        except Exception:
            del self._dispatcher.requests[number]
            raise
        return future
