"""DreamerV3's losses in float64 NumPy, with plain loops, convolutions and recursions."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.special import expit, log_softmax, rel_entr, softmax

BINS = np.sign(points := np.linspace(-20, 20, 255)) * np.expm1(abs(points))


def activate(layer, x):
    x = x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-4) * layer["scale"]
    return x * expit(x)


def linear(layer, x):
    return x @ layer["kernel"] + layer["bias"]


def stack(layers, *inputs):
    x = np.concatenate(inputs, -1)
    for index in range(sum(name.startswith("norm") for name in layers)):
        x = activate(layers[f"norm_{index}"], linear(layers[f"linear_{index}"], x))
    return linear(layers["output"], x) if "output" in layers else x


def blocks(layer, inputs):
    return [x @ kernel + bias for x, kernel, bias in zip(inputs, layer["kernel"], layer["bias"], strict=True)]


def convolve(layer, x):
    windows = sliding_window_view(np.pad(x, ((0, 0), (2, 2), (2, 2), (0, 0))), (5, 5), (1, 2))
    return np.einsum("bhwcij,ijco->bhwo", windows, layer["kernel"]) + layer["bias"]


def encode(params, observation):
    x, vector = observation["image"] / 255 - 0.5, observation["vector"]
    for index in range(4):
        x = convolve(params[f"conv_{index}"], x)
        x = activate(params[f"norm_{index}"], sliding_window_view(x, (2, 2), (1, 2))[:, ::2, ::2].max((4, 5)))
    return np.concatenate(
        [stack(params["vector"], np.sign(vector) * np.log1p(abs(vector))), x.reshape(len(x), -1)], 1
    )


def decode(params, h, z, grid):
    maps = blocks(params["from_h"], np.split(h, len(params["from_h"]["bias"]), 1))
    x = np.concatenate([each.reshape(len(h), *grid, -1) for each in maps], -1)
    x = activate(params["norm"], x + linear(params["from_z"], stack(params["hidden"], z)).reshape(x.shape))
    for index in range(3):
        x = activate(params[f"norm_{index}"], convolve(params[f"conv_{index}"], x.repeat(2, 1).repeat(2, 2)))
    return expit(convolve(params["output"], x.repeat(2, 1).repeat(2, 2))), stack(params["vector"], h, z)


def advance(params, h, z, action):
    inputs = [stack(params["h"], h), stack(params["z"], z), stack(params["action"], np.clip(action, -1, 1))]
    parts = np.split(h, len(params["hidden"]["bias"]), 1)
    hidden = blocks(params["hidden"], [np.concatenate([part, *inputs], 1) for part in parts])
    gates = blocks(
        params["gates"], np.split(activate(params["norm"], np.concatenate(hidden, 1)), len(parts), 1)
    )
    reset, candidate, update = np.concatenate([np.split(each, 3, 1) for each in gates], -1)
    return expit(update - 1) * np.tanh(expit(reset) * candidate) + (1 - expit(update - 1)) * h


def categoricals(logits, uniform):
    """The mixed probabilities, and a draw from them."""
    logits = logits.reshape(*uniform.shape, -1)
    probabilities = 0.99 * softmax(logits, -1) + 0.01 / logits.shape[-1]
    chosen = (probabilities.cumsum(-1) > uniform[..., None]).argmax(-1)
    return probabilities, np.eye(logits.shape[-1])[chosen].reshape(len(logits), -1)


def mean(logits):
    return softmax(logits, -1) @ BINS


def cross_entropy(logits, values):
    return -np.array(
        [np.interp(x, BINS, row) for x, row in zip(values, log_softmax(logits, -1), strict=True)]
    )


def policy(outputs, noise, discrete):
    """An action as a vector, its log-probability, and the entropy."""
    if discrete:
        logs = log_softmax(outputs, 1)
        action = np.eye(logs.shape[1])[(logs + noise).argmax(1)]
        return action, (action * logs).sum(1), -(np.exp(logs) * logs).sum(1)
    centre, spread = np.split(outputs, 2, 1)
    std = 0.1 + 0.9 * expit(spread + 2)
    normalizer = np.log(std * np.sqrt(2 * np.pi))
    return np.tanh(centre) + std * noise, -(noise**2 / 2 + normalizer).sum(1), (normalizer + 0.5).sum(1)


def losses(params, slow, rows, draws, classes, discrete, discount=1 - 1 / 333):
    """Each term as (time, batch), and the new percentiles."""
    arrival, terms, states = rows.arrival, [], []
    length, batch = arrival.first[1:].shape
    h = np.float64((np.uint32(rows.latent.h[0]) << 16).view(np.float32))
    z = np.eye(classes)[rows.latent.z[0]].reshape(batch, -1)
    actions = np.eye(draws.actions.shape[-1])[rows.action] if discrete else rows.action
    for t in range(1, length + 1):
        seen, kept = {name: x[t] for name, x in arrival.observation.items()}, ~arrival.first[t, :, None]
        h = advance(params["core"], kept * h, kept * z, kept * actions[t - 1])
        posterior, z = categoricals(
            stack(params["posterior"], h, encode(params["encoder"], seen)), draws.posterior[t - 1]
        )
        prior, _ = categoricals(stack(params["prior"], h), draws.posterior[t - 1])
        image, vector = decode(params["decoder"], h, z, [side // 16 for side in seen["image"].shape[1:3]])
        goes_on, wanted = expit(stack(params["continuation"], h, z)[:, 0]), discount * ~arrival.terminal[t]
        divergence = np.maximum(rel_entr(posterior, prior).sum((1, 2)), 1)
        symlog = np.sign(seen["vector"]) * np.log1p(abs(seen["vector"]))
        states.append((h, z))
        terms.append(
            {
                "reconstruction": ((image - seen["image"] / 255) ** 2).sum((1, 2, 3))
                + ((vector - symlog) ** 2).sum(1),
                "reward": cross_entropy(stack(params["reward"], h, z), arrival.reward[t]),
                "continuation": -wanted * np.log(goes_on) - (1 - wanted) * np.log(1 - goes_on),
                "dynamics": divergence,
                "representation": 0.1 * divergence,
            }
        )
    found = {name: np.array([each[name] for each in terms]) for name in terms[0]}

    def critic_loss(state, target):
        logits = stack(params["critic"], *state)
        return cross_entropy(logits, target) + cross_entropy(logits, mean(stack(slow.critic, *state)))

    path, choices = [tuple(map(np.concatenate, zip(*states, strict=True)))], []
    for noise, uniform in zip(draws.actions, draws.prior, strict=True):
        choices.append(policy(stack(params["actor"], *path[-1]), noise, discrete))
        h = advance(params["core"], *path[-1], choices[-1][0])
        path.append((h, categoricals(stack(params["prior"], h), uniform)[1]))
    rewards, values = ([mean(stack(params[name], *state)) for state in path] for name in ("reward", "critic"))
    goes_on = [expit(stack(params["continuation"], *state)[:, 0]) for state in path]
    returns = [values[-1]]
    for t in range(len(choices), 0, -1):
        returns.insert(0, rewards[t] + goes_on[t] * (0.05 * values[t] + 0.95 * returns[0]))
    low, high = percentiles = 0.99 * slow.percentiles + 0.01 * np.percentile(returns[:-1], [5, 95])
    found["actor"] = found["critic"] = 0
    for t, (_, log_probability, entropy) in enumerate(choices):
        weight, advantage = (
            np.prod(goes_on[: t + 1], 0) / len(choices),
            (returns[t] - values[t]) / max(1, high - low),
        )
        found["actor"] -= (weight * (log_probability * advantage + 3e-4 * entropy)).reshape(length, batch)
        found["critic"] += (weight * critic_loss(path[t], returns[t])).reshape(length, batch)

    bootstrap, found["replay_critic"] = returns[0].reshape(length, batch), np.zeros((length, batch))
    target = bootstrap[-1]
    for t in range(length - 2, -1, -1):  # State t is row t + 1.
        mixing = 0.95 * ~arrival.last[t + 2]
        later = (1 - mixing) * bootstrap[t + 1] + mixing * target
        target = arrival.reward[t + 2] + discount * ~arrival.terminal[t + 2] * later
        found["replay_critic"][t] = (
            0.3 * ~arrival.last[t + 1] * critic_loss(states[t], target) * length / (length - 1)
        )
    return found, percentiles
