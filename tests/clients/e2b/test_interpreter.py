"""The code interpreter."""

import base64
import json
import time

import pytest
from e2b import NotFoundException, TimeoutException


def test_output_is_streamed_before_the_cell_ends(sandbox):
    code = """import os, time
print("ready")
while not os.path.exists("/tmp/go"): time.sleep(0.05)
os.write(2, "é\\u2028".encode()[:1]); time.sleep(0.2); os.write(2, "é\\u2028".encode()[1:])
"value" """
    done = sandbox.run_code(code, on_stdout=lambda _: sandbox.files.write("/tmp/go", ""))
    assert ("".join(done.logs.stdout), "".join(done.logs.stderr)) == ("ready\n", "é\u2028")
    assert (done.text, done.error, done.execution_count) == ("value", None, 1)


def test_a_table_has_its_data_and_a_figure_its_chart(sandbox):
    table = sandbox.run_code("import pandas; pandas.DataFrame({'a': [1, 2]})").results[0]
    assert table.data == {"a": [1, 2]}
    assert "<table" in table.html
    code = """import matplotlib.pyplot as plt
plt.bar(["x", "y"], [3, 4], label="sold"); plt.title("Sales"); plt.ylabel("Weight (kg)")
plt.show()"""
    (figure,) = sandbox.run_code(code).results
    assert base64.b64decode(figure.png).startswith(b"\x89PNG")
    chart = figure.chart
    assert (chart.type.value, chart.title, chart.y_unit) == ("bar", "Sales", "kg")
    assert [(bar.label, bar.value) for bar in chart.elements] == [("x", 3), ("y", 4)]


def test_each_way_to_fail_is_an_error(sandbox):
    error = sandbox.run_code("1 / 0").error
    assert (error.name, error.value) == ("ZeroDivisionError", "division by zero")
    assert "1 / 0" in error.traceback
    assert sandbox.run_code("(exit 3)", language="bash").error.value == "3"
    crash = sandbox.run_code("import os; os.kill(os.getpid(), 9)")
    assert "SIGKILL" in crash.error.value
    assert "variables are gone" in "".join(crash.logs.stderr)


def test_hanging_up_interrupts_the_cell_and_keeps_its_variables(sandbox):
    sandbox.run_code("import time")
    with pytest.raises(TimeoutException):
        sandbox.run_code("kept = 5; time.sleep(1000)", timeout=2)
    assert sandbox.run_code("kept").text == "5"


def test_contexts_are_apart_and_outlive_the_daemon(sandbox, restart_daemon):
    context = sandbox.create_code_context(cwd="/srv/new")
    sandbox.run_code("x = 'default'")
    sandbox.run_code("import os; x = os.getcwd()", context=context)
    restart_daemon()
    assert [it.id for it in sandbox.list_code_contexts()] == ["python", context.id]
    assert sandbox.run_code("x", context=context).text == context.cwd == "/srv/new"
    sandbox.restart_code_context(context)
    assert sandbox.run_code("x", context=context).error.name == "NameError"
    sandbox.remove_code_context(context)
    with pytest.raises(NotFoundException):
        sandbox.run_code("x", context=context)
    assert sandbox.run_code("x").text == "default"


def test_the_default_context_is_the_one_that_tools_use(sandbox, cryobox):
    sandbox.run_code("shared = 42")
    arguments = {"sandbox_id": sandbox.sandbox_id, "code": "shared", "user": "root"}
    assert json.loads(cryobox("call", "runCode", json.dumps(arguments)))["value"] == "42"


def test_a_print_is_one_message(sandbox):
    for _ in range(20):
        assert sandbox.run_code("print('a', 1)").logs.stdout == ["a 1\n"]


def test_cells_and_commands_are_in_the_timeline(sandbox, cryobox):
    sandbox.run_code("print('é' * 3); 6 * 7")
    sandbox.run_code("1 / 0")
    sandbox.commands.run("sleep 0.3; echo unread", background=True).disconnect()
    deadline = time.monotonic() + 60
    while "\nunread\n<== " not in (logs := cryobox("logs", sandbox.sandbox_id)):
        assert time.monotonic() < deadline, logs
        time.sleep(0.05)
    assert "\nééé\n42\n<== " in logs
    assert "ZeroDivisionError" in cryobox("logs", "--json", sandbox.sandbox_id)
