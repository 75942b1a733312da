"""Agents from the dependency group `clients`, on a model that is trained to call functions.

Each is given the server's address and a temperature of 0, so that the test is repeatable, and is otherwise as it comes.
"""

import asyncio

import pytest

from sennit.checkpoint import Checkpoint
from tests.server.harness import MODEL, Server
from tests.support.checkpoints import AGENT_MODEL

pytestmark = pytest.mark.slow
QUESTION = "What is the weather in Paris?"


@pytest.fixture(scope="module")
def server():
    # A reply that never ends stops at the context.
    with Server(Checkpoint.open(AGENT_MODEL).folder, "--max-model-len=512", "--cache-memory=1GiB") as server:
        yield server


@pytest.fixture(autouse=True)
def environment(server, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", "none")
    monkeypatch.setenv("no_proxy", "127.0.0.1")


def with_openai_agents(server, function):
    import agents

    settings = agents.ModelSettings(temperature=0)
    agent = agents.Agent(
        "Assistant", model=MODEL, tools=[agents.function_tool(function)], model_settings=settings
    )
    result = asyncio.run(agents.Runner.run(agent, QUESTION, max_turns=3))
    assert result.last_response_id.startswith("resp_")
    return result.final_output


def with_pydantic_ai(server, function):
    import pydantic_ai

    agent = pydantic_ai.Agent(f"openai:{MODEL}", tools=[function], model_settings={"temperature": 0})
    result = asyncio.run(agent.run(QUESTION, usage_limits=pydantic_ai.UsageLimits(request_limit=3)))
    assert result.response.provider_response_id.startswith("resp_")
    return result.output


def with_anthropic(server, function):
    import anthropic

    runner = server.anthropic.beta.messages.tool_runner(
        model=MODEL,
        messages=[{"role": "user", "content": QUESTION}],
        tools=[anthropic.beta_tool(function)],
        max_tokens=200,
        max_iterations=3,
        stream=True,
        extra_body={"temperature": 0},
    )
    message = runner.until_done()
    assert message.stop_reason == "end_turn"
    return message.content[0].text


@pytest.mark.parametrize("run", [with_openai_agents, with_pydantic_ai, with_anthropic])
def test_an_agent_calls_a_tool_and_answers_from_its_result(server, run):
    cities = []

    def get_weather(city: str) -> str:
        """Get the current weather in a city."""
        cities.append(city)
        return "It is 17 degrees and foggy."

    answer = run(server, get_weather)
    print(f"{run.__name__} asked about {cities} and answered {answer!r}")
    assert cities == ["Paris"]
    assert "17" in answer
    assert "tool_" not in answer
