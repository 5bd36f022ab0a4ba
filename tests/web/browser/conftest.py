from tests.integrations.conftest import no_proxy

__all__ = ["no_proxy"]
