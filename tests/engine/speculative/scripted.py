"""A proposer that knows the answers, and is wrong on cue."""

import jax
import jax.numpy as jnp
import numpy as np

import transom
from tests.support.tiny import VOCAB
from transom.engine.speculative.proposer import chain
from transom.engine.speculative.tree import Tree

CHAIN = chain(4)
TREE = (-1, -1, 0, 1, 1, 2, 4, 4, 7)  # Its deepest path, drafts 1, 4, 7 and 8, is not stored in order.


class Scripted(transom.Proposer):
    """After `n` tokens, the first `right[n % len(right)]` drafts on the deepest path are right, and no others."""

    lookback = 3
    back_off = False

    def __init__(self, results, right, parents=CHAIN):
        texts = [each.prompt_token_ids + out.token_ids for each in results for out in each.outputs]
        width = 300 * (1 + max(map(len, texts)) // 300)
        self.texts = jnp.array([[-1] * 3 + text + [0] * (width - len(text)) for text in texts])
        self.right = jnp.array(np.resize(right, width))
        self.parents = parents

    def propose(self, context):
        tree = Tree(self.parents)
        lengths = context.lengths[:, None]
        # Each sequence follows the script that best matches its last three tokens.
        row = (self.texts[:, lengths + np.arange(3)[None]] == context.tokens[None]).sum(axis=2).argmax(axis=0)
        depths = tree.depths[None, 1:]
        deepest = np.isin(np.arange(1, tree.nodes), tree.paths[tree.depths.argmax()])
        truth = self.texts[row[:, None], lengths + 2 + depths]
        return jnp.where(deepest[None] & (depths <= self.right[lengths]), truth, (truth + 1) % VOCAB)


def assert_same_answers(results, expected, atol=1e-4):
    for result, other in zip(results, expected, strict=True):
        for out, plain in zip(result.outputs, other.outputs, strict=True):
            for field in ("token_ids", "text", "finish_reason", "stop_reason"):
                assert getattr(out, field) == getattr(plain, field)
            np.testing.assert_allclose(out.token_logprobs, plain.token_logprobs, rtol=0, atol=atol)
            for ours, theirs in zip(out.top_logprobs or (), plain.top_logprobs or (), strict=True):
                np.testing.assert_allclose(sorted(ours.values()), sorted(theirs.values()), rtol=0, atol=atol)


def recording(proposer):
    """Returns the proposer, and a function that lists each whole sequence that it was shown, with its drafts."""
    seen = []

    def note(tokens, lengths, drafts):
        rows = zip(tokens.tolist(), lengths.tolist(), drafts.tolist(), strict=True)
        seen.extend((text[-length:], guesses) for text, length, guesses in rows if length)

    class Recording(type(proposer)):
        lookback = 256

        def propose(self, context):
            drafts = super().propose(context)
            jax.debug.callback(note, context.tokens, context.lengths, drafts)
            return drafts

    def everything():
        jax.effects_barrier()
        assert len(seen) > 10
        return seen

    proposer.__class__ = Recording
    return proposer, everything
