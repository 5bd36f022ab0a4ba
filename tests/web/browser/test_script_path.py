import pytest

from tests.web.helpers import make_app


@pytest.mark.parametrize("query", ["", "?v=2"])
def test_a_path_that_only_ends_like_the_scripts_is_the_apps(query):
    app = make_app()
    app.get("/files/<path:name>")(lambda name: name)
    assert app.test_client().get(f"/files/_idempotency/script{query}").text == "_idempotency/script"
    assert app.test_client().get(f"/_idempotency/script{query}").mimetype == "text/javascript"
