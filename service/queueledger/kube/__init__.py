"""The Kubernetes adapter."""

import sys
from importlib import import_module

# These packages of kubernetes-asyncio import a class for every kind, which takes a third of a
# second. We use none of them, so their imports are made lazy before anything else loads them.
_PACKAGES = (
    "kubernetes_asyncio",
    "kubernetes_asyncio.client",
    "kubernetes_asyncio.config.kube_config",
)
# It serves only for Configuration.get_basic_auth_token, which nothing here calls.
_UNUSED = "kubernetes_asyncio.client.configuration", "urllib3"

_mode, _filter = sys.get_lazy_imports(), sys.get_lazy_imports_filter()
sys.set_lazy_imports_filter(
    lambda importer, imported, _names: (
        (importer, imported) == _UNUSED
        or (importer in _PACKAGES and imported.startswith(_PACKAGES[0]))
    )
)
sys.set_lazy_imports("all")
try:
    import_module(_PACKAGES[-1])
finally:
    sys.set_lazy_imports(_mode)
    sys.set_lazy_imports_filter(_filter)
