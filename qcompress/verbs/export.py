"""`export`: write an archive's model again, without data, or a PyTorch model as it is."""

from pathlib import Path

from msgspec import Struct

from qcompress.choices import STORED_WIDTHS, Format, Precision, check_format
from qcompress.errors import UserError
from qcompress.files import PathLike, check_outputs, staged
from qcompress.model.archive import read_archive
from qcompress.model.sources import InputShapes, ModelSource, TorchOptions, is_pytorch, open_model
from qcompress.passes.emit import emit, format_notes
from qcompress.verify.session import open_user_model


class Exported(Struct, frozen=True):
    output: str
    output_bytes: int
    notes: tuple[str, ...] = ()


def export(
    source: ModelSource,
    output: PathLike | None = None,
    *,
    format: Format = "packed",
    precision: Precision = "original",
    weights: PathLike | None = None,
    input_shape: InputShapes = (),
    trust_pickle: bool = False,
) -> Exported:
    """Write the ONNX file of a `.qcz` archive, or the float ONNX file of a PyTorch model."""
    check_format(format, precision)
    notes: tuple[str, ...] = ()
    options = TorchOptions(weights, input_shape, trust_pickle)
    if is_pytorch(source):
        if format in STORED_WIDTHS or precision != "original":
            raise UserError(
                "A PyTorch model is exported as it is. For another format, give it to `qcompress quantize`."
            )
        file = open_model(source, options)
        assert isinstance(file.loadable, bytes)
        path, sources, content = file.path, file.sources, file.loadable
    else:
        options.refuse_for(path := Path(str(source)))
        sources, content = (path,), emit(archive := read_archive(path), format, precision)
        notes = tuple(format_notes(archive.plan, format))
    target = Path(output or path.with_suffix(".onnx"))
    check_outputs([target], sources)
    # The default name may be that of the float model, which nothing could bring back.
    if output is None and target.exists() and target.read_bytes() != content:
        raise UserError(f"{target} exists and holds another model. Give -o, with that name to replace it.")
    with staged({target: content}) as drafts:
        open_user_model(drafts[target], str(target))
    return Exported(str(target), len(content), notes)
