"""A smolagents program whose code runs in a cryobox sandbox.

pip install 'smolagents[e2b]'
eval "$(cryobox e2b env)"
python smolagent.py
"""

from typing import Any

from smolagents import ChatMessage, CodeAgent, MessageRole, Model


class ScriptedModel(Model):
    """Stands in for a model, and answers with these steps in turn."""

    def __init__(self, *steps: str) -> None:
        super().__init__()
        self.steps = iter(steps)

    def generate(self, *_: Any, **__: Any) -> ChatMessage:
        return ChatMessage(MessageRole.ASSISTANT, f"<code>{next(self.steps)}</code>")


# For a real one, set HF_TOKEN and use smolagents.InferenceClientModel().
MODEL = ScriptedModel(
    "total = sum(scores); print(total)",
    "final_answer(f'The mean is {total / len(scores)}')",
)


def main() -> None:
    with CodeAgent(tools=[], model=MODEL, executor_type="e2b") as agent:
        print(agent.run("Find the mean score.", additional_args={"scores": [3, 5, 34]}))


if __name__ == "__main__":
    main()
