import pytest
from freezegun import freeze_time

from .market import Market


@pytest.fixture
def market():
    return Market()


@pytest.fixture
def clock():
    with freeze_time(real_asyncio=True) as clock:
        yield clock
