"""One rule for each ATen op, which writes it in the idx dialect. Importing a file registers its."""

from importlib import import_module
from pkgutil import iter_modules

for _module in iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")
