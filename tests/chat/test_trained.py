"""Sennit's own prompt for tools, on a model that is trained to call them but whose template has no format."""

import pytest

from sennit import SamplingParams
from tests.chat.histories import say
from tests.support.replies import tool

QUESTIONS = {
    "What is the weather in Paris?": "get_weather",
    "Is it raining in Oslo right now?": "get_weather",
    "What does AAPL trade at?": "get_stock_price",
    "Get me the price of MSFT.": "get_stock_price",
}


@pytest.mark.slow
def test_a_model_calls_the_right_tool_and_answers_from_its_result(open_llm):
    llm = open_llm("HuggingFaceTB/SmolLM2-1.7B-Instruct", max_model_len=1024, threads=None)
    tools = [
        tool("get_weather", {"city": {"type": "string"}}),
        tool("get_stock_price", {"ticker": {"type": "string"}}),
    ]
    chats = [[say("user", question)] for question in QUESTIONS]

    def replies():
        outputs = llm.chat(chats, SamplingParams(temperature=0, max_tokens=40), tools=tools)
        return [output.outputs[0].message for output in outputs]

    for chat, reply, name in zip(chats, replies(), QUESTIONS.values(), strict=True):
        [call] = reply["tool_calls"]
        assert (reply["content"], call["function"]["name"]) == ("", name)
        chat += [reply, say("tool", "18", tool_call_id=call["id"])]
    answers = replies()
    assert not any("tool_calls" in answer or "<" in answer["content"] for answer in answers)
    assert sum("18" in answer["content"] for answer in answers) >= 3
