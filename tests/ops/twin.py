"""The delta rule in float64, from its equations."""

import numpy as np


def sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


def unit(x):
    return x / np.sqrt((x * x).sum(-1, keepdims=True) + 1e-6)


def delta_rule(q, k, v, g, beta, state):
    """One sequence, tokens first, with q already scaled. Returns the outputs, and the state after 0, 1, ... tokens."""
    q, k = (np.repeat(x, v.shape[1] // x.shape[1], axis=1) for x in (q, k))
    out, states = np.zeros(v.shape), [state.astype(np.float64)]
    for t in range(len(v)):
        state = states[-1] * np.exp(g[t]).reshape(len(state), -1, 1)
        change = beta[t, :, None] * (v[t] - np.einsum("hkv,hk->hv", state, k[t]))
        states.append(state + k[t, :, :, None] * change[:, None])
        out[t] = np.einsum("hkv,hk->hv", states[-1], q[t])
    return out, np.array(states)
