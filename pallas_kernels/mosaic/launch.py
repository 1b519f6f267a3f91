"""Programmatic dependent launch (PDL), by which a kernel starts while the one before it is still running."""

from jax.experimental.pallas import mosaic_gpu as plgpu


def await_inputs() -> None:
    """Waits for the previous kernel to end, and lets the next one start. It makes this kernel's launch a dependent one.

    Until it has called this, no warpgroup may write global memory, or read any that its program writes.
    """
    plgpu.griddepcontrol_wait()
    plgpu.griddepcontrol_launch_dependents()
