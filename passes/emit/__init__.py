"""Passes that write a Plan into its graph."""

import onnx

from qcompress.model.archive import Archive
from qcompress.model.graph import export_model, import_model
from qcompress.passes.builder import Builder, tidy
from qcompress.passes.emit.correct_biases import correct_biases
from qcompress.passes.emit.decode_weights import decode_weights
from qcompress.passes.emit.pack_embeddings import pack_embeddings
from qcompress.passes.emit.quantize_activations import quantize_activations
from qcompress.passes.emit.scale_rows import scale_rows
from qcompress.passes.emit.wiring import Wiring


def emit(archive: Archive) -> bytes:
    """The `packed` ONNX file. `quantize` and `export` both come through here, so they write the same bytes."""
    model = import_model(onnx.ModelProto.FromString(archive.skeleton))
    wiring = Wiring.of(Builder(model.graph), archive.plan)
    for rewrite in (correct_biases, pack_embeddings, decode_weights, scale_rows, quantize_activations):
        try:
            rewrite(wiring)
        except Exception as error:
            error.add_note(f"in the pass {rewrite.__name__}")
            raise
    tidy(model.graph)
    return export_model(model).SerializeToString(deterministic=True)
