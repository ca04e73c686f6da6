"""The values that options take. This module is light enough for `--help` to import."""

from typing import Literal

Method = Literal["auto", "wq", "kmeans", "uniform"]
Rounding = Literal["feedback", "nearest"]
Preprocess = Literal["unit", "imagenet", "raw"]
Format = Literal["packed"]
ActBits = Literal[8, "float"]
