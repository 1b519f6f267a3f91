"""What keeps the engines of several processes in step. Each schedules for itself, and all must decide alike."""

import hashlib
import secrets
from collections.abc import Sequence

from transom.engine.devices import Devices
from transom.engine.intake import Intake
from transom.engine.jobs import Job


def common_seed(devices: Devices, seed: int | None) -> int:
    """The first process's."""
    return int(devices.exchange([secrets.randbits(63) if seed is None else seed])[0, 0])


def check_same_settings(devices: Devices, *settings: object) -> None:
    if not _agree(devices, settings):
        raise ValueError("every process must create its LLM with the same model and options")


def check_same_jobs(devices: Devices, jobs: Sequence[Job], intake: Intake) -> None:
    """Different work would leave the devices waiting for each other, or mix their answers."""
    requests = [(each.tokens, each.targets, each.params, each.key) for job in jobs for each in job.requests]
    if not _agree(devices, [[type(job).__name__ for job in jobs], requests]):
        intake.reseed(common_seed(devices, None))  # Each has drawn keys for its own requests.
        raise ValueError("every process must make the same call, with the same prompts and sampling parameters")


def _agree(devices: Devices, value: object) -> bool:
    digest = int.from_bytes(hashlib.blake2b(repr(value).encode(), digest_size=8).digest(), signed=True)
    return bool((devices.exchange([digest]) == digest).all())
