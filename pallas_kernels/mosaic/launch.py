"""Programmatic dependent launch (PDL), by which a kernel starts while the one before it is still running."""

from jax.experimental.pallas import mosaic_gpu as plgpu


def await_inputs() -> None:
    """Waits for the previous kernel to end, and lets the next one start. It makes this kernel's launch a dependent one.

    Every warpgroup must call it before it reads or writes global memory. Even weights may be the previous kernel's
    result, so until then they can only be prefetched into L2.
    """
    plgpu.griddepcontrol_wait()
    plgpu.griddepcontrol_launch_dependents()
