"""`export`: write an archive's model again, without data."""

from pathlib import Path
from typing import get_args

from msgspec import Struct

from qcompress.choices import Format, check_choice
from qcompress.errors import UserError
from qcompress.files import PathLike, check_outputs, staged
from qcompress.model.archive import read_archive
from qcompress.passes.emit import emit
from qcompress.verify.session import open_user_model


class Exported(Struct, frozen=True):
    output: str
    output_bytes: int


def export(source: PathLike, output: PathLike | None = None, *, format: Format = "packed") -> Exported:
    """Write the ONNX file of a `.qcz` archive. By default it goes beside the archive, under the same name."""
    check_choice("format", format, get_args(Format))
    path = Path(source)
    archive = read_archive(path)
    target = Path(output or path.with_suffix(".onnx"))
    check_outputs([target], [path])
    content = emit(archive)
    # The default name may be that of the float model, which nothing could bring back.
    if output is None and target.exists() and target.read_bytes() != content:
        raise UserError(f"{target} exists and holds another model. Give -o, with that name to replace it.")
    with staged({target: content}) as drafts:
        open_user_model(drafts[target])
    return Exported(str(target), len(content))
