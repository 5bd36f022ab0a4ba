"""What the commands tell a person about a request and its stuck workflow."""

from tests.contrib.console.desk import Desk


def output(desk, *args):
    return desk.app.test_cli_runner().invoke(args=["idem", *args]).output


def test_show_names_each_key_and_says_that_the_caller_saw_a_failure():
    desk = Desk()
    seen, unseen = (output(desk, "show", item.id) for item in (desk.seen_to_fail("a"), desk.cut_off("b")))
    assert seen.startswith("Request\n") and "\n\nWorkflow\n" in seen
    assert "Its caller saw it fail" in seen
    assert "Its caller saw it fail" not in unseen


def test_a_workflow_is_not_offered_as_a_step_to_settle():
    desk = Desk()
    assert "These were: ['charge']" in output(desk, "settle", desk.cut_off().id, "--step", "reserve")
