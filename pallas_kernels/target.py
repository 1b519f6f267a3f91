"""The device that a program is built for, and the dispatcher that picks each operation's implementation on it."""

import contextlib
import contextvars
import dataclasses
import functools
import importlib
import logging
from collections.abc import Callable, Iterator
from typing import Any, Generic, NamedTuple, TypeVar

import jax

logger = logging.getLogger("transom")

BACKENDS = ("auto", "mosaic", "portable", "xla")
MOSAIC_MIN_JAX = (0, 11, 2)

ProblemT = TypeVar("ProblemT")
_platform: contextvars.ContextVar[str | None] = contextvars.ContextVar("platform", default=None)
_invariant_target = jax.make_user_context(None)  # Unlike a ContextVar, it is part of the key of every cached trace.


class Implementation(NamedTuple, Generic[ProblemT]):
    """One way to run an operation. A problem holds the static facts of a call, such as its shapes and dtypes."""

    backend: str
    run: Callable[..., Any]
    obstacle: Callable[[ProblemT, "Target"], str | None] | None = None  # Says why it cannot run. XLA's has none.
    batch_invariant: bool = False  # Under a target that asks for it, a token's bits do not depend on the batch.


@dataclasses.dataclass(frozen=True, eq=False)
class Operation(Generic[ProblemT]):
    """An operation's implementations, in order of preference. The last are XLA's, which run everywhere."""

    name: str
    implementations: tuple[Implementation[ProblemT], ...]
    essential: bool = False  # Falling back to XLA is logged, or is an error if one of its kernels was named.

    def implementation(self, backend: str) -> Callable[..., Any]:
        """Returns the function that runs this operation on `backend`."""
        return next(each.run for each in self.implementations if each.backend == backend)


class Choice(NamedTuple):
    """Which backend serves an operation, and why."""

    operation: str
    backend: str
    reason: str


@dataclasses.dataclass(frozen=True, kw_only=True)
class Target:
    """What kernels know of where they will run. It is resolved once, and is part of each compiled program's key."""

    platform: str
    device_kind: str
    compute_capability: str | None = None
    core_count: int = 1
    backend: str = "auto"  # As the user asked for it. "portable" turns off Hopper's kernels, and "xla" all of them.
    portable_failure: str | None = None  # How a portable kernel failed its check on this device.
    sharded: bool = False  # The pass is split over a mesh.
    differentiable: bool = False  # The pass may be differentiated.
    batch_invariant: bool = False  # Only implementations that give a token the same bits in any batch may run.

    def __post_init__(self) -> None:
        if self.backend not in BACKENDS:
            raise ValueError(f"unknown attention backend {self.backend!r}: choose from {', '.join(BACKENDS)}")

    @classmethod
    def of(cls, device: Any, backend: str = "auto", *, sharded: bool = False) -> "Target":
        """Describes a JAX device."""
        return cls(
            platform=device.platform,
            device_kind=device.device_kind,
            compute_capability=getattr(device, "compute_capability", None),
            core_count=getattr(device, "core_count", 1),
            backend=backend,
            sharded=sharded,
        )

    @property
    def sm90_obstacle(self) -> str | None:
        """Why no Hopper kernel can run here, or None if they can."""
        if self.backend == "portable":
            return "the portable backend turns off Hopper's kernels"
        if self.compute_capability != "9.0":
            return f"the Mosaic kernel needs a Hopper GPU (H100 or H200), and the device is {self.device_kind}"
        return self.sm80_obstacle

    @property
    def sm80_obstacle(self) -> str | None:
        """Why no portable kernel can run here, or None if they can."""
        major = (self.compute_capability or "").partition(".")[0]  # An AMD card has a name in its place.
        if not major.isdigit() or int(major) < 8:
            return f"the portable kernel needs an NVIDIA GPU from Ampere on, and the device is {self.device_kind}"
        if not has_mosaic():
            needed = ".".join(map(str, MOSAIC_MIN_JAX))
            return f"the Mosaic kernel needs JAX {needed} or newer (so Python 3.12), and this is JAX {jax.__version__}"
        return self.portable_failure

    def import_kernels(self) -> None:
        """Imports Mosaic GPU if it can run here. A stored executable needs the calls that this registers with XLA."""
        if self.sm80_obstacle is None:
            importlib.import_module("jax.experimental.pallas.mosaic_gpu")

    def choose(self, operation: Operation[ProblemT], problem: ProblemT) -> Choice:
        """Returns the first of the operation's implementations that can run `problem` here."""
        if self.backend == "xla":
            in_xla = (each for each in operation.implementations if each.obstacle is None)
            allowed = next(each for each in in_xla if self._obstacle(each, problem) is None)
            return Choice(operation.name, allowed.backend, "asked for by name")
        reasons = []
        for implementation in operation.implementations:
            obstacle = self._obstacle(implementation, problem)
            if obstacle is None:
                break
            reasons.append(obstacle)
        reason = reasons[0] if reasons else f"supported on {self.device_kind}"
        if not operation.essential or implementation.backend == self.backend:
            return Choice(operation.name, implementation.backend, reason)

        by_backend = {each.backend: each for each in operation.implementations}
        if named := by_backend.get(self.backend):
            raise ValueError(f'attention backend "{self.backend}" cannot run: {self._obstacle(named, problem)}')
        is_xla = implementation.obstacle is None
        has_portable = "portable" in by_backend
        if is_xla and has_portable and not self.batch_invariant:
            reason = reasons[-1]  # The kernel that asks least of the device came closest.
        # Off Hopper, XLA is no fallback for an operation that has only Hopper's kernel.
        if is_xla and (has_portable or self.sm90_obstacle is None):
            log_fallback(reason, costly=self.platform == "gpu")
        return Choice(operation.name, implementation.backend, reason)

    def _obstacle(self, implementation: Implementation[ProblemT], problem: ProblemT) -> str | None:
        if self.batch_invariant and not implementation.batch_invariant:
            return f"the {implementation.backend} implementation is not batch-invariant"
        return implementation.obstacle(problem, self) if implementation.obstacle else None


def has_mosaic() -> bool:
    """Returns whether this JAX is new enough for the Mosaic GPU kernels."""
    return jax.__version_info__ >= MOSAIC_MIN_JAX


@functools.cache
def log_fallback(reason: str, *, costly: bool) -> None:
    """Logs, once for each reason, that attention runs on XLA."""
    logger.log(logging.WARNING if costly else logging.INFO, "Attention falls back to XLA: %s", reason)


@contextlib.contextmanager
def tracing_for(target: Target) -> Iterator[None]:
    """Tells `traced_platform` where the code in the block will run, which need not be in this process.

    The block also gets the target's arithmetic.
    """
    token = _platform.set(target.platform)
    try:
        with arithmetic_for(target):
            yield
    finally:
        _platform.reset(token)


def traced_platform() -> str:
    """Returns the platform that code is being traced for, for layers that may be called without a target."""
    return _platform.get() or jax.default_backend()


def arithmetic_for(target: Target) -> contextlib.AbstractContextManager[None]:
    """Makes the arithmetic that is traced in the block batch-invariant if the target asks for it, and else plain."""
    return _invariant_target(target if target.batch_invariant else None)


def invariant_target() -> Target | None:
    """Returns the target of the batch-invariant pass that is being traced, or None in any other pass.

    Norms, adapters and the LM head are called without a target, and learn of the mode from this.
    """
    return _invariant_target.value


def default_device() -> Any:
    """Returns the device on which JAX puts new arrays."""
    configured = jax.config.jax_default_device
    if configured is None or isinstance(configured, str):
        return jax.local_devices(backend=configured)[0]
    return configured


def device_of(arrays: Any) -> Any:
    """Returns a device that holds the first array of a tree. Traced arrays are taken to be on the default device."""
    for leaf in jax.tree.leaves(arrays):
        if isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer):
            return next(iter(leaf.sharding.addressable_devices or leaf.devices()))
    return default_device()


def host_device() -> Any:
    """Returns the CPU device, or the first device if `JAX_PLATFORMS` leaves the CPU out."""
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        return jax.local_devices()[0]


def resolve_target(backend: str | Target, arrays: Any) -> Target:
    """Returns the target for a public function's `backend` argument. The engine passes the one that it resolved."""
    return backend if isinstance(backend, Target) else Target.of(device_of(arrays), backend)
