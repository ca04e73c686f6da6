"""Runs a decoder as its users do, with nothing but onnxruntime."""

import numpy as np


def first_feed(session, ids, head_size=None):
    """For a prompt. `head_size` is for a model that leaves it free."""
    shapes = {spec.name: spec.shape for spec in session.get_inputs() if spec.name.startswith("past")}
    caches = {name: np.zeros((len(ids), s[1], 0, head_size or s[3]), np.float32) for name, s in shapes.items()}
    return _feed(session, ids, caches, 0)


def _feed(session, ids, caches, start):
    end = start + ids.shape[1]
    feed = {
        "input_ids": ids,
        "attention_mask": np.ones((len(ids), end), np.int64),
        "position_ids": np.tile(np.arange(start, end), (len(ids), 1)),
        "use_cache_branch": np.array([start > 0]),
    }
    return {spec.name: (feed | caches)[spec.name] for spec in session.get_inputs()}


def stepwise(session, ids, prompt, head_size=None):
    """The scores of the first `prompt` tokens, then those of each further token, which sees the others in the cache."""
    feed = first_feed(session, ids[:, :prompt], head_size)
    names = [name for name in feed if name.startswith("past")]
    for place in range(prompt, ids.shape[1] + 1):
        scores, *caches = session.run(None, feed)
        yield scores
        feed = _feed(session, ids[:, place : place + 1], dict(zip(names, caches, strict=True)), place)
