"""`Launch`, a call on the device, and the reading of its output."""

import dataclasses
import itertools
import math

import jax
import numpy as np

from transom.engine.runner.programs import PackedOutput
from transom.engine.scheduling.batch import Batch
from transom.engine.scheduling.sequence import Sample


@dataclasses.dataclass(frozen=True)
class Launch:
    """A call that the device may still be running."""

    batch: Batch
    output: PackedOutput  # Without the arrays that nothing will use.
    scores: jax.Array | None  # As the program `Score` returns them, if some sequence is being scored.
    weight_version: int
    first_run: bool  # It was the first call of its bucket, so its time may include compilation.
    padded: bool  # It ran in a larger bucket than it needs, since its own was not compiled yet.

    def has_ended(self) -> bool:
        """Returns whether the device has finished the call."""
        return self.output.samples.is_ready()  # type: ignore[attr-defined]

    def read(self) -> list[list[Sample]]:
        """Waits for the call, and returns each chunk's samples.

        A prefill chunk has one, which follows its last token. A chunk that decodes or is scored has one for each token.
        """
        ids, logprob_bits = np.asarray(self.output.samples)[:2, :, : len(self.batch.chunks)]
        tokens = ids.T.tolist()
        logprobs = logprob_bits.view(np.float32).T.tolist()
        versions = itertools.repeat(self.weight_version)
        results = []
        offset = 0  # Of the chunk, on the step's token axis.
        for row, (sequence, start, stop) in enumerate(self.batch.chunks):
            if sequence.targets is not None:
                scores = np.asarray(self.scores)[:, offset : offset + stop - start]
                chosen = sequence.targets[start:stop], scores[1, :, 0].view(np.float32).tolist()
            else:
                chosen = tokens[row][: stop - start], logprobs[row]
            if sequence.num_top is None:
                samples: list[Sample] = list(zip(*chosen, itertools.repeat(None), versions, strict=False))
            else:
                top = np.asarray(self.output.top)[:, :, row] if sequence.targets is None else scores[..., 1:]
                top_ids, top_bits = top[..., : sequence.num_top]
                samples = list(map(_with_top, *chosen, top_ids.tolist(), top_bits.view(np.float32).tolist(), versions))
            if self.batch.drafting:  # The token is -1 at the depths that a round did not reach.
                samples = [sample for sample in samples if sample[0] >= 0]
            results.append(samples)
            offset += stop - start
        return results

    def drafted(self) -> np.ndarray:
        """Returns how many tokens were drafted for each row of a call that speculates."""
        return np.asarray(self.output.samples)[2].sum(axis=0)


def _with_top(token: int, logprob: float, top_ids: list[int], top_logprobs: list[float], version: int) -> Sample:
    """Returns a sample whose likeliest tokens include the chosen one, and leave out those that a filter removed."""
    top = {other: each for other, each in zip(top_ids, top_logprobs, strict=True) if each > -math.inf}
    return token, logprob, top | {token: logprob}, version


def for_host(output: PackedOutput, batch: Batch) -> PackedOutput:
    """Starts to copy what the host will read of a call's output, and lets go of what stays on the device."""
    output.samples.copy_to_host_async()
    if any(chunk.sequence.num_top is not None for chunk in batch.chunks):
        output.top.copy_to_host_async()
    return PackedOutput(output.samples, output.top)
