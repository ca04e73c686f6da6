"""Turns the options of `quantize` into each layer's settings, and refuses what cannot work before any long step."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from msgspec.structs import replace

from qcompress.choices import ActBits
from qcompress.config import checked, settle_layers
from qcompress.data.dataset import Dataset
from qcompress.data.split import Split
from qcompress.errors import UserError
from qcompress.model.disk import MAX_MESSAGE_BYTES
from qcompress.model.external import byte_size
from qcompress.model.graph import Model, constants, placeholder
from qcompress.model.layers import Layer, check_finite
from qcompress.progress import silent
from qcompress.search.budget import Budget
from qcompress.settings import Config, Rule, Settings
from qcompress.switchable import TERNARY
from qcompress.verify.compare import Comparer
from qcompress.verify.session import NamedSession


def judging_samples(
    split: Split, budget: Budget | None, original: NamedSession
) -> tuple[Dataset | None, Dataset | None]:
    """The samples that a search may see, and those that measure its result."""
    if budget is None or budget.max_drop is None:
        return split.evaluation, split.evaluation
    if split.evaluation is None or len(split.evaluation) < 2:
        raise UserError("--max-drop needs samples to measure the drop on. Give --eval-data, or more --data.")
    order = np.random.default_rng(0).permutation(len(split.evaluation))
    search, confirmation = (split.evaluation.subset(np.sort(half)) for half in np.array_split(order, 2))
    scores = Comparer(original, original, {}).run([search.subset(slice(search.batch_size))], silent).scores
    if not scores or scores[0].drop is None or not (scores[0].has_truth or scores[0].name == "agreement"):
        raise UserError("--max-drop needs class scores, or samples with labels. Add labels, or give --avg-bits.")
    return search, confirmation


def settled_budget(
    asked: Budget | None, rules: Config, settings: Mapping[Layer, Settings], bits: int, resume: bool
) -> Budget | None:
    """A depth profile spreads `bits` over the layers."""
    if any(chosen.widths for chosen in settings.values()):
        return asked
    if len(set(rules.widths)) > 1 or TERNARY in rules.widths:
        raise UserError("A list of widths, or 1.5, is for --method bitmixer. Add that, or give one whole --bits.")
    if asked and asked.avg_bits is None and resume:
        raise UserError("--max-size and --max-drop may train several models, so they cannot --resume. Leave it out.")
    return asked or (Budget(avg_bits=bits) if rules.profile else None)


def check_needs_no_data(settings: Mapping[Layer, Settings], act_bits: ActBits | None, rules: Config) -> None:
    if any(chosen.narrows_input for chosen in settings.values()):
        remedy = "drop --act-bits" if act_bits else "--act-bits float"
        raise UserError(f"Activations below 8 bits are fitted to real samples. Give --data, or {remedy}.")
    if rules.sensitivity != "output":
        raise UserError(
            "The Hessian is measured on real samples. Give --data, or leave `sensitivity` out of the config."
        )
    if act_bits == 8 and any(layer.node.op == "Conv" for layer in settings):
        raise UserError("A Conv's 8-bit activations need ranges from real samples. Give --data, or drop --act-bits.")


def default_settings(rules: Config, options: Mapping[str, Any]) -> Settings:
    """An option beats the top of the config."""
    given = {key: value for key, value in options.items() if value is not None}
    defaults = checked(given, Rule, "Bad option").over(rules.over(Settings()))
    return replace(defaults, bits=int(max(rules.widths, default=defaults.bits)))


def chosen_layers(
    model: Model, layers: list[Layer], rules: Config, defaults: Settings, name: str
) -> dict[Layer, Settings]:
    if not layers:
        quantized = any("Quantize" in node.op or "Integer" in node.op for node in model.graph.nodes)
        cause = "is quantized already. Start from the float model" if quantized else "has no layer with float weights"
        raise UserError(f"There is nothing to compress: {name} {cause}.")
    check_finite(layers, name)
    chosen = {layer: each for layer, each in settle_layers(rules, defaults, layers).items() if not each.skip}
    if not chosen:
        raise UserError("There is nothing to compress: the config skips every layer. Remove a `skip`.")
    weights = {layer.weight_name for layer in chosen}
    if sum(byte_size(placeholder(t)) for t in constants(model.graph) if t.name not in weights) > MAX_MESSAGE_BYTES:
        raise UserError(f"Over 2 GB of {name} would stay as it is, which is more than an archive holds. Skip less.")
    return chosen
