"""What the example shop's provider has on its books."""

import sqlite3
from contextlib import closing
from pathlib import Path


def charged(shop):
    """The cents of each charge."""
    with closing(sqlite3.connect(Path(shop.instance_path, "provider.sqlite3"), timeout=20)) as books:
        return [cents for (cents,) in books.execute("SELECT cents FROM charges ORDER BY id")]
