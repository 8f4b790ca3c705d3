"""What must happen before Flower starts a run, where `fade` is not there to see to it.

pyproject.toml names a module of this package as the ClientApp. To check that name, `flwr run`
imports the package, and only then bundles the app and starts its SuperLink, which inherits the
environment.
"""

from fade_flower.entry.bundling import replace_flowers_listing
from fade_flower.entry.heap import return_spare_copies
from fade_flower.proxies import exempt_loopback

exempt_loopback()
replace_flowers_listing()
return_spare_copies()
