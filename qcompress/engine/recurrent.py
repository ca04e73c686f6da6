"""LSTM, GRU and RNN, with their default activations."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from qcompress.engine.table import op, require

State = tuple[Tensor, ...]
Cell = Callable[[Tensor, State, Tensor, Tensor], State]
"""From a step's projected input, the state, and the recurrent weights and bias, to the next state."""


@op("LSTM")
def lstm(*inputs: Tensor | None, **attrs: Any) -> State:
    def cell(projected: Tensor, state: State, weights: Tensor, bias: Tensor) -> State:
        gates, candidate = torch.addmm(projected + bias, state[0], weights.T).split(3 * weights.shape[1], 1)
        let_in, let_out, keep = gates.sigmoid().chunk(3, 1)
        memory = keep * state[1] + let_in * candidate.tanh()
        return let_out * memory.tanh(), memory

    require(not attrs.get("input_forget"))
    return _unroll(cell, ["Sigmoid", "Tanh", "Tanh"], 2, inputs, attrs)


@op("GRU")
def gru(*inputs: Tensor | None, linear_before_reset: int = 0, **attrs: Any) -> State:
    def cell(projected: Tensor, state: State, weights: Tensor, bias: Tensor) -> State:
        [hidden], gated = state, 2 * weights.shape[1]
        keep, reset = torch.addmm(projected[:, :gated] + bias[:gated], hidden, weights[:gated].T).sigmoid().chunk(2, 1)
        recalled = torch.addmm(bias[gated:], hidden if linear_before_reset else reset * hidden, weights[gated:].T)
        candidate = (projected[:, gated:] + (reset * recalled if linear_before_reset else recalled)).tanh()
        return (candidate.lerp(hidden, keep),)

    return _unroll(cell, ["Sigmoid", "Tanh"], 1, inputs, attrs)


@op("RNN")
def rnn(*inputs: Tensor | None, **attrs: Any) -> State:
    def cell(projected: Tensor, state: State, weights: Tensor, bias: Tensor) -> State:
        return (torch.addmm(projected + bias, state[0], weights.T).tanh(),)

    return _unroll(cell, ["Tanh"], 1, inputs, attrs)


def _unroll(cell: Cell, activations: list[str], states: int, inputs: tuple[Any, ...], attrs: dict[str, Any]) -> State:
    """Every step's output `[time, direction, batch, hidden]`, then the last states."""
    x, input_weights, weights, biases, lengths, *starts = inputs + (None,) * (8 - len(inputs))
    directions, gates, width = weights.shape
    require(all(peepholes is None for peepholes in starts[states:]) and not attrs.get("layout") and "clip" not in attrs)
    require(attrs.get("activations", activations) in (activations, activations * 2))
    biases = x.new_zeros(directions, 2 * gates) if biases is None else biases
    starts = [x.new_zeros(directions, x.shape[1], width) if start is None else start for start in starts[:states]]
    sequences, ends = [], []
    for way in range(directions):
        projected, bias = (x @ input_weights[way].T + biases[way, :gates]).unbind(), biases[way, gates:]
        state, outputs, recurrent = tuple(start[way] for start in starts), {}, weights[way]
        for time in range(len(x))[:: -1 if way or attrs.get("direction") == "reverse" else 1]:
            moved = cell(projected[time], state, recurrent, bias)
            if lengths is None:
                state, outputs[time] = moved, moved[0]
            else:
                running = (time < lengths)[:, None]
                state = tuple(new.where(running, old) for new, old in zip(moved, state, strict=True))
                outputs[time] = moved[0] * running
        sequences.append(torch.stack([outputs[time] for time in range(len(x))]))
        ends.append(state)
    return torch.stack(sequences, 1), *map(torch.stack, zip(*ends, strict=True))
