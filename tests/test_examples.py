import jax
import jax.numpy as jnp
import numpy as np

from examples import own_decode_loop as own
from examples import policy_gradient


def test_the_policy_learns_from_its_own_samples():
    rewards, drifts = np.array(policy_gradient.train(steps=10)).T
    assert rewards[0] < 0.65 < 0.85 < rewards[-1]
    assert drifts.max() < 1e-3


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
