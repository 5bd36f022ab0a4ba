"""Four workers, whose metrics add up because they write them to one folder."""

import os
import shutil
import tempfile

from gunicorn.arbiter import Arbiter

bind = "127.0.0.1:8000"
workers = 4
control_socket_disable = True

# prometheus_client reads this when it is imported, so the app itself would set it too late.
_metrics = os.environ["PROMETHEUS_MULTIPROC_DIR"] = tempfile.mkdtemp(prefix="shop-metrics-")


def when_ready(server: Arbiter) -> None:
    password = "$SHOP_ADMIN_TOKEN" if os.environ.get("SHOP_ADMIN_TOKEN") else "admin-token"
    server.log.info("The console is at /admin/idem/. Sign in as admin, with the password %s", password)


def on_exit(server: Arbiter) -> None:
    shutil.rmtree(_metrics, ignore_errors=True)
