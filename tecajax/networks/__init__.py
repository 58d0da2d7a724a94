"""The built-in network families. Importing the package imports, and so registers, all of them."""

import importlib
import pkgutil

for _module_info in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module_info.name)
