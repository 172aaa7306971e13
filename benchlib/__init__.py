"""Compare PyTorch data loaders on your own data and machine, and train with the winner.

The names in `__init__.pyi` are the public API. Every submodule is private. Each name is imported on first
use, so that `import benchlib` loads no heavy library.
"""

import lazy_loader

__version__ = "0.1.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
