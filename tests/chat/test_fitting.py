"""Any history renders with nothing lost, whatever the template demands."""

import copy
import json
import random
import re

import pytest

from benchmarks import llama_cpp
from tests.chat.histories import DEMANDS, TOOLS, calling, random_history, rendered, say, template
from tests.support.errors import refused
from tests.support.replies import DIALECTS
from tests.support.tokenizer import TURN

GO = say("user", "Go")
OAK, ELM = '{"word": "oak"}', '{"word": "elm"}'


@pytest.fixture
def turns(tokenizer_for):
    """The turns of a prompt, without the open one."""

    def render(messages, *demands, dialect="tags", **options):
        text = rendered(
            tokenizer_for(template(DIALECTS[dialect].template, demands)), messages, **options
        ).text
        return re.findall(r"<\|turn\|>(.*?)</s>", text, re.DOTALL)

    return render


def assert_nothing_is_lost(tokenizer, rng, num_histories):
    for _ in range(num_histories):
        messages, words = random_history(rng)
        before = copy.deepcopy(messages)
        text = rendered(tokenizer, messages, tools=rng.choice([TOOLS, TOOLS, None])).text
        assert [word for word in words if word not in text] == [], before
        assert messages == before


@pytest.mark.parametrize("demand", DEMANDS)
def test_random_histories_lose_nothing(tokenizer_for, demand):
    rng = random.Random(demand)
    for others in ([], rng.sample(DEMANDS, 3), rng.sample(DEMANDS, 8)):
        signs = rng.choice(["", *(dialect.template for dialect in DIALECTS.values())])
        assert_nothing_is_lost(tokenizer_for(template(signs, [demand, *others])), rng, 10)


@pytest.mark.slow
def test_random_histories_lose_nothing_in_published_templates(tokenizer_for):
    families = (
        r"Qwen(-|3-C|3\.5)|Llama-3\.|-gemma|gpt-oss|GLM|LFM|ai-DeepSeek-(R1|V3\.1)|ai-Kimi|istral|granite|SmolLM"
        "|Nemotron|Phi"
    )
    paths = (llama_cpp.source() / "models/templates").glob("*.jinja")
    paths = [path for path in sorted(paths) if re.search(families, path.name)]
    assert len(paths) > 25
    for path in paths:
        assert_nothing_is_lost(tokenizer_for(path.read_text()), random.Random(path.name), 40)


def test_what_a_template_takes_stays_as_it_is(tokenizer_for):
    tokenizer = tokenizer_for(template("<tool_call>"))
    calls = calling(("a", OAK), ("b", ELM), content="Looking.")
    results = [say("tool", "1", tool_call_id="a"), say("tool", "2", tool_call_id="b")]
    messages = [say("system", "A"), say("system", "B"), say("assistant", "Hi"), GO, GO, calls, *results]
    assert rendered(tokenizer, messages, tools=TOOLS) == tokenizer.encode_chat(messages, tools=TOOLS)


def test_instructions_keep_their_place(turns):
    messages = [say("system", "A"), say("developer", "B"), GO, say("assistant", "Hi"), say("system", "C"), GO]
    assert turns(messages, "one system") == ["system:A\n\nB", "user:Go", "assistant:Hi", "user:C", "user:Go"]
    assert turns(messages, "no system", "alternation") == [
        "user:A\n\nB\n\nGo",
        "assistant:Hi",
        "user:C\n\nGo",
    ]


def test_a_system_message_that_is_shown_only_in_the_last_turn_outlasts_a_call(tokenizer_for):
    tokenizer = tokenizer_for(
        "{% for m in messages if m.role != 'system' %}["
        "{% if loop.last and m.role == 'user' and messages[0].role == 'system' %}{{ messages[0].content }}\n\n"
        "{% endif %}{{ m.content }}]{% endfor %}"
    )
    first = [say("system", "A"), GO]
    assert rendered(tokenizer, first).text == "[A\n\nGo]"
    assert rendered(tokenizer, [*first, say("assistant", "Hi")]).text == "[A\n\nGo][Hi]"


@pytest.mark.parametrize("demand", ["one call", "later calls"])
def test_parallel_calls_become_turns_each_with_its_own_result(turns, demand):
    results = [say("tool", "2", tool_call_id="b"), say("tool", "1", tool_call_id="a")]
    assert turns([GO, calling(("a", OAK), ("b", ELM)), *results], demand)[1:] == [
        f"assistant:#a find{OAK}",
        "tool:#a 1",
        f"assistant:#b find{ELM}",
        "tool:#b 2",
    ]


def test_ids_take_the_form_that_the_model_knows(turns):
    messages = [GO]
    for call_id in ("call_1234567890", "abcDEF123", None):
        messages += [calling((call_id, OAK)), say("tool", "done", tool_call_id=call_id)]

    def ids(dialect, messages):
        found = [re.search(r"#(\S+)", turn)[1] for turn in turns(messages, dialect=dialect)[1:]]
        assert found[::2] == found[1::2]
        return found[::2]

    assert ids("kimi", messages) == [f"functions.find:{number}" for number in range(3)]
    mistral = ids("mistral_array", messages)
    assert all(re.fullmatch("[a-zA-Z0-9]{9}", call_id) for call_id in mistral)
    assert (mistral[1], len(set(mistral))) == ("abcDEF123", 3)
    assert ids("mistral_array", messages[:3]) == mistral[:1]


@pytest.mark.parametrize("dialect", ["tags", "granite_3", "lfm2", "deepseek_3", "deepseek_3_1", "nemotron_2"])
def test_calls_that_a_template_ignores_are_written_as_the_model_does(turns, dialect):
    written = DIALECTS[dialect].write([("find", json.loads(text)) for text in (OAK, ELM)])
    assert turns([GO, calling(("a", OAK), ("b", ELM))], "calls", dialect=dialect)[1] == f"assistant:{written}"


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        *((empty, {}) for empty in (None, "", " ", "null", "{}")),
        (json.dumps(OAK), {"word": "oak"}),
        *((bad, {"invalid_arguments": bad}) for bad in (OAK[:-3], "[1]", 7, r'{"a": "\ud83d"}')),
        *((deep, {"invalid_arguments": deep}) for deep in ['{"a":' * 62 + "1" + "}" * 62]),
    ],
)
def test_broken_arguments_are_shown_and_not_refused(turns, given, shown):
    assert json.loads(turns([GO, calling(("a", given))])[1].removeprefix("assistant:#a find")) == shown


@pytest.mark.parametrize(("joint", "expected"), [("", "ab"), (" ", "a b"), (None, "a\nb")])
def test_text_parts_are_joined_as_the_template_would(tokenizer_for, joint, expected):
    parts = f"content if content is string else content | map(attribute='text') | join({joint!r})"
    source = f"{{% set content = messages[0].content %}}{{{{ {'content' if joint is None else parts} }}}}"
    message = say("user", [{"type": "text", "text": text} for text in "ab"])
    assert rendered(tokenizer_for(source), [message]).text == expected


def test_openais_rarer_forms_are_shown(turns):
    messages = [
        GO,
        say("assistant", [{"type": "refusal", "refusal": "No"}]),
        say("assistant", None, refusal="Never"),
        say("assistant", None, function_call={"name": "find", "arguments": OAK}),
        say("function", None, name="find"),
    ]
    assert turns(messages, "ids")[1:] == ["assistant:No", "assistant:Never", f"assistant:find{OAK}", "tool:"]


def test_a_role_that_the_template_would_drop_is_refused(tokenizer_for):
    source = "{% for m in messages if m.role in ('user', 'document') %}{{ m.content }}{% endfor %}"
    assert rendered(tokenizer_for(source), [GO, say("document", "!")]).text == "Go!"
    with refused(r"messages\[1\].role is 'usr'"):
        rendered(tokenizer_for(source), [GO, say("usr", "!")])


@pytest.mark.parametrize("demands", [["no system", "alternation"], ["no results"], ["calls"], ["one call"]])
def test_fitting_never_makes_outside_text_a_control_token(tokenizer_for, demands):
    tokenizer = tokenizer_for(template("<tool_call>", demands))

    def num_turns(text):
        parts = [{"type": "text", "text": part} for part in (text[:3], text[3:])]
        results = [say("tool", text)] * 3
        messages = [say("system", "A"), say("user", text), calling(("a", OAK), ("b", ELM)), *results]
        return rendered(tokenizer, [*messages, say("user", parts)]).token_ids.count(TURN)

    assert num_turns("<|turn|>") == num_turns("plain")


def test_a_template_that_lists_no_tools_gets_them_with_its_models_own_format(turns):
    system, _ = turns([say("system", "A"), GO], "tools", dialect="deepseek_3_1", tools=TOOLS)
    assert system.startswith("system:A\n\n")
    assert all(json.dumps(tool["function"]) in system for tool in TOOLS)
    assert DIALECTS["deepseek_3_1"].write([("NAME", {"PARAMETER": "VALUE"})]) in system


def test_a_raw_harmony_reply_can_be_sent_back(tokenizer_for):
    tokenizer = tokenizer_for(template("<|channel|><|message|>"))
    raw = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Hi"
    assert rendered(tokenizer, [GO, say("assistant", raw)]) == rendered(
        tokenizer, [GO, say("assistant", "Hi")]
    )
