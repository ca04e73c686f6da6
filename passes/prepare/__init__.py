"""Passes that bring a float graph to the form that calibration expects, without changing what it computes."""

from qcompress.model.graph import Model
from qcompress.passes.builder import run_passes, tidy
from qcompress.passes.prepare.centre_embeddings import centre_embeddings
from qcompress.passes.prepare.fold_affine import fold_affine
from qcompress.passes.prepare.fold_constants import fold_constants
from qcompress.passes.prepare.fold_gemm_factors import fold_gemm_factors
from qcompress.passes.prepare.lift_constants import lift_constants
from qcompress.passes.prepare.merge_copies import merge_copies


def prepare(model: Model) -> None:
    passes = (lift_constants, fold_constants, fold_gemm_factors, fold_affine, merge_copies, centre_embeddings)
    _tidy(model)  # onnxruntime takes nodes in any order.
    run_passes((step for rewrite in passes for step in (rewrite, _tidy)), model)


def _tidy(model: Model) -> None:
    tidy(model.graph)
