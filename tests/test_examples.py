import jax
import jax.numpy as jnp
import numpy as np
import pytest

import transom
from examples import own_decode_loop as own
from examples import own_model, policy_gradient


@pytest.mark.slow
def test_the_policy_learns_from_its_own_samples():
    rewards, drifts = np.array(policy_gradient.train(steps=10)).T
    assert rewards[0] < 0.65 < 0.85 < rewards[-1]
    assert drifts.max() < 1e-3


def test_a_users_own_model_is_trained_saved_and_served():
    with own_model.serve() as llm:
        results = llm.generate([[1, 2], [4, 6], [5, 8]], transom.SamplingParams(temperature=0, max_tokens=20))
        assert llm.stats()["accepted_tokens"] > 0
    for result in results:
        first, second = result.prompt_token_ids
        assert result.outputs[0].token_ids == [(second + (second - first) * n) % 16 for n in range(1, 21)]


def test_a_scan_over_layers_equals_dense_attention_and_copies_no_pool():
    params, steps = own.init_params(jax.random.key(0), jnp.float32), 70
    num_pages = 2**9 if jax.default_backend() == "cpu" else 2**13
    arguments = params, *own.init_cache(3, num_pages, jnp.float32), jnp.arange(3), jax.random.key(1)
    with jax.default_matmul_precision("highest"):
        compiled = own.decode.lower(*arguments, steps).compile()
    _, pages, tokens, logits = compiled(*arguments)
    assert compiled.memory_analysis().temp_size_in_bytes < pages[0].nbytes / 4

    weights = jax.tree.map(lambda leaf: np.asarray(leaf, np.float64), params)
    x = weights["embedding"][np.concatenate([np.arange(3)[:, None], tokens[:, :-1]], axis=1)]
    distance = np.arange(steps)[:, None] - np.arange(steps)
    for qkv in weights["qkv"]:
        q, k, v = np.einsum("btw,wnhd->nbhtd", x, qkv)
        shares = np.exp(q @ k.swapaxes(2, 3) / own.HEAD_DIM**0.5) * ((distance >= 0) & (distance < own.WINDOW))
        x = x + (shares / shares.sum(-1, keepdims=True) @ v).swapaxes(1, 2).reshape(x.shape)
    np.testing.assert_allclose(logits, x @ weights["head"], atol=1e-3)
