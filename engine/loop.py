"""The engine loop: schedule, launch, record."""

from collections.abc import Callable, Iterable

from transom.engine.request import Request
from transom.engine.runner import Runner
from transom.engine.scheduler import Scheduler


def run_to_completion(
    scheduler: Scheduler, runner: Runner, requests: Iterable[Request], on_step: Callable[[list[Request]], object]
) -> None:
    """Runs until every request has finished. `on_step` gets those that each step finished.

    A step is launched before the one ahead of it is read, so the device does not wait for the host.
    """
    unread = None
    try:
        for request in requests:
            scheduler.add(request)
        while scheduler.busy:
            batch = scheduler.schedule()
            launch = runner.launch(batch) if batch else None
            if unread:
                on_step(scheduler.record(unread.batch, unread.read()))
            unread = launch
    except BaseException:  # Also Ctrl-C: the table and the pool are donated, so either may be gone.
        runner.reset()
        scheduler.reset()
        raise
