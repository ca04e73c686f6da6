"""What an exported file says about itself, for `inspect` and `diff --layers`. No runtime needs any of it."""

import re
import zlib
from collections.abc import Callable, Sequence

import onnx
import onnx_graphsurgeon as gs

from qcompress.plan import Weight

_LEVELS = re.compile(r"(wq|kmeans|uniform|llt)([1-8])\.q[0-9a-f]+")
_RESCALED = "qcompress.rescaled"


def marked(levels: gs.Tensor, weight: Weight) -> gs.Tensor:
    """Put a weight's method and width into the name of the tensor that holds its levels."""
    levels.name = f"{weight.method}{weight.bits}.{levels.name}"
    return levels


def mark_of(tensor: gs.Tensor) -> tuple[str, int] | None:
    return (match[1], int(match[2])) if (match := _LEVELS.fullmatch(tensor.name)) else None


def mark_rescaled(header: onnx.ModelProto, names: Sequence[str]) -> None:
    """These tensors keep their names, but each channel has been multiplied by a factor that later layers undo."""
    if names:
        kept = [entry for entry in header.graph.metadata_props if entry.key != _RESCALED]
        header.graph.ClearField("metadata_props")
        header.graph.metadata_props.extend(kept)
        header.graph.metadata_props.add(key=_RESCALED, value=" ".join(map(_digest, names)))


def rescaled_test(header: onnx.ModelProto) -> Callable[[str], bool]:
    digests = {word for entry in header.graph.metadata_props if entry.key == _RESCALED for word in entry.value.split()}
    return lambda name: _digest(name) in digests


def _digest(name: str) -> str:
    """Exporters' names are long, and in a small model they would show in the file's size."""
    return f"{zlib.crc32(name.encode()):x}"
