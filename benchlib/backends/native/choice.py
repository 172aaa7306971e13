"""Chooses which of `native`'s engines suits a source and its settings.

Those that need torchvision are imported only once they are chosen, since that takes over a second.
"""

import warnings

from benchlib.backends.native import NativeOptions
from benchlib.backends.native.loader import NativeLoader, StreamedLoader
from benchlib.backends.native.threads import ThreadedLoader
from benchlib.data.datasets import Opaque, is_stream
from benchlib.data.formats.shard_stream import ShardStream
from benchlib.data.rows import Rows
from benchlib.loading.engine import Engine
from benchlib.loading.setup import Setup


def _in_threads(setup: Setup) -> type[ThreadedLoader] | None:
    """Returns the engine whose threads make the batches, or None if some step needs worker processes."""
    samples, settings = setup.samples, setup.settings
    if settings.own_code:
        return None
    if samples.are_pictures:
        return NativeLoader
    from benchlib.backends.native.bands import BandLoader, FeatureLoader, runs_in_threads

    if not runs_in_threads(settings):
        return None
    return FeatureLoader if samples.are_features and isinstance(samples, Rows) else BandLoader


def native_loader(setup: Setup, options: NativeOptions) -> Engine:
    """Opens the engine of `native` for a source."""
    samples, settings = setup.samples, setup.settings
    is_streamed = isinstance(samples, ShardStream)
    if isinstance(samples, Opaque):
        from benchlib.backends.native.datasets import CompiledDatasetLoader, CompiledStreamLoader

        return (CompiledStreamLoader if is_stream(samples.dataset) else CompiledDatasetLoader)(setup, options)
    if is_streamed and not settings.own_code:
        return StreamedLoader(setup, options)
    if settings.paired and not is_streamed:
        from benchlib.backends.native.annotated import AnnotatedLoader

        return AnnotatedLoader(setup, options)
    if (engine := _in_threads(setup)) is None:
        from benchlib.backends.native.own_code import OwnCodeLoader, StreamedOwnCodeLoader

        return (StreamedOwnCodeLoader if is_streamed else OwnCodeLoader)(setup, options)
    if options.worker_init_fn:
        warnings.warn(
            "worker_init_fn is not called: every step is compiled, so no process starts.", stacklevel=4
        )
    return engine(setup, options)
