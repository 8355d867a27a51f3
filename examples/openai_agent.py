"""An OpenAI Agents program whose shell is in a cryobox sandbox.

pip install 'openai-agents[e2b]'
eval "$(cryobox e2b env)"
python openai_agent.py
"""

from agents import RunConfig, Runner
from agents.extensions.sandbox import E2BSandboxClient, E2BSandboxClientOptions
from agents.sandbox import Manifest, SandboxAgent, SandboxRunConfig
from agents.sandbox.entries import File
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call

# This stands in for a model: it runs one command, and answers with the last line of the output.
# For a real one, set OPENAI_API_KEY and write MODEL = "gpt-5".
SUM = "awk '{ total += $1 } END { print \"The total is\", total }' scores.txt"
MODEL = ScriptedModel(
    [
        [function_call("exec_command", {"cmd": SUM}, call_id="sum")],
        ModelStep.respond(
            lambda call: [assistant_message(call.input[-1]["output"].strip().splitlines()[-1])]
        ),
    ]
)


def main() -> None:
    agent = SandboxAgent(
        name="Analyst",
        model=MODEL,
        instructions="Use the shell to answer.",
        default_manifest=Manifest(entries={"scores.txt": File(content=b"3\n5\n34\n")}),
    )
    sandbox = SandboxRunConfig(
        client=E2BSandboxClient(), options=E2BSandboxClientOptions(sandbox_type="e2b")
    )
    config = RunConfig(sandbox=sandbox, tracing_disabled=True)
    print(Runner.run_sync(agent, "Add up scores.txt.", run_config=config).final_output)


if __name__ == "__main__":
    main()
