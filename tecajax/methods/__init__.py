"""The adaptation methods. Each published one defaults to its paper's setting."""

# ruff: noqa: I001 - Each import registers its methods, so this is the order of `METHODS`.
from tecajax.methods.baselines import bn_adapt, source
from tecajax.methods.tent import tent
from tecajax.methods.eata import eata, eta
from tecajax.methods.cotta import cotta
from tecajax.methods.rotta import rotta
from tecajax.methods.t3a import t3a
from tecajax.methods.sar import sar
from tecajax.methods.deyo import deyo
from tecajax.methods.roid import cmf, roid
from tecajax.methods.rdumb import rdumb
from tecajax.methods.lame import lame
from tecajax.methods.default import default
from tecajax.methods.tttflow import tttflow, tttflow_control
from tecajax.methods.ttt import ttt
from tecajax.methods.ttt_plus_plus import ttt_plus_plus
from tecajax.methods.neo import neo
from tecajax.methods.pea import pea
from tecajax.methods.zerosiam import zerosiam
from tecajax.methods.memo import memo
from tecajax.methods.asr import asr
from tecajax.methods.presets import PRESETS

__all__ = [
    "PRESETS",
    "asr",
    "bn_adapt",
    "cmf",
    "cotta",
    "default",
    "deyo",
    "eata",
    "eta",
    "lame",
    "memo",
    "neo",
    "pea",
    "rdumb",
    "roid",
    "rotta",
    "sar",
    "source",
    "t3a",
    "tent",
    "ttt",
    "ttt_plus_plus",
    "tttflow",
    "tttflow_control",
    "zerosiam",
]
