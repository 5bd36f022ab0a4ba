from tests.functions.conftest import market
from tests.integrations.conftest import no_proxy

__all__ = ["market", "no_proxy"]
