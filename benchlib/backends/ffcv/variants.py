"""Chooses between FFCV's tuned pipeline and its stock one."""

from benchlib.backends.ffcv import FfcvOptions
from benchlib.backends.ffcv.loader import FfcvLoader  # first, since it imports FFCV with care
from benchlib.backends.ffcv.stock import StockLoader
from benchlib.data.formats.beton import Beton
from benchlib.loading.engine import Engine
from benchlib.loading.setup import Setup


def ffcv_loader(setup: Setup[Beton], options: FfcvOptions) -> Engine:
    return (StockLoader if options.variant == "stock" else FfcvLoader)(setup, options)
