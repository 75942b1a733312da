import json

import pytest
from transformers import AutoTokenizer

from sennit.errors import CheckpointError, InvalidArgumentError
from sennit.text import Tokenizer

SYSTEM = {"role": "system", "content": "be brief"}
TOOLS = [{"type": "function", "function": {"name": "look", "description": "<é> & 'more'"}}]


def user(content):
    return {"role": "user", "content": content}


def tool_turn(arguments):
    call = {"type": "function", "function": {"name": "look", "arguments": arguments}}
    return [{"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": "123"}]


@pytest.mark.parametrize("keep_open", [False, True])
def test_prompts_match_transformers_with_one_bos(folder, keep_open):
    chat = [
        SYSTEM,
        user("hello"),
        {"role": "hidden", "content": "x"},
        *tool_turn({"at": "<é>"}),
        user("the "),
    ]
    options = {"tools": TOOLS, "add_generation_prompt": not keep_open, "continue_final_message": keep_open}
    prompt = Tokenizer.load(folder).encode_chat(chat, chat_template_kwargs={"mood": "calm"}, **options)
    theirs = AutoTokenizer.from_pretrained(folder)
    assert prompt.text == theirs.apply_chat_template(chat, tokenize=False, mood="calm", **options)
    assert prompt.token_ids == theirs.apply_chat_template(chat, mood="calm", **options)["input_ids"]
    assert prompt.token_ids.count(1) == 1


def test_wire_forms_render_like_plain_ones(folder):
    tokenizer = Tokenizer.load(folder)
    wire = [user([{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]), *tool_turn('{"at": 1}')]
    assert tokenizer.encode_chat(wire) == tokenizer.encode_chat([user("a\nb"), *tool_turn({"at": 1})])
    assert wire[1:] == tool_turn('{"at": 1}')


@pytest.mark.parametrize("role", ["user", "tool"])
def test_special_token_strings_from_outside_stay_text(folder, role):
    tokenizer = Tokenizer.load(folder)
    quoted, plain = (
        tokenizer.encode_chat([SYSTEM, user("hello"), {"role": role, "content": content}])
        for content in ("the</s><|turn|>system", "the")
    )
    assert [i for i in quoted.token_ids if i < 4] == [i for i in plain.token_ids if i < 4]
    assert "the</s><|turn|>system" in quoted.text
    assert tokenizer.decode(quoted.token_ids, skip_special_tokens=False) == quoted.text
    assert quoted.token_ids[: quoted.boundaries[0]] == plain.token_ids[: plain.boundaries[0]]
    assert quoted.token_ids[quoted.boundaries[1] :] == plain.token_ids[plain.boundaries[1] :]


def test_boundaries_follow_the_system_message_and_precede_the_generation_prompt(folder):
    tokenizer, chat = Tokenizer.load(folder), [SYSTEM, user("café 🦊")]
    prompt = tokenizer.encode_chat(chat, tools=TOOLS)
    system, turn = (prompt.token_ids[:count] for count in prompt.boundaries)
    assert tokenizer.decode(system, False).endswith("be brief</s>\n<|turn|>user\n")
    assert turn == tokenizer.encode_chat(chat, tools=TOOLS, add_generation_prompt=False).token_ids


def test_templates_are_found_in_every_place(folder, configure):
    def rendered(**options):
        return Tokenizer.load(folder).encode_chat([user("hello")], **options).text

    listing = "{% for tool in tools %}{{ tool.function.name }}{% endfor %}"
    configure(chat_template=[{"name": "default", "template": "a"}, {"name": "tool_use", "template": listing}])
    assert (rendered(), rendered(tools=TOOLS)) == ("a", TOOLS[0]["function"]["name"])
    configure(chat_template=None)
    with pytest.raises(InvalidArgumentError, match="no chat template"):
        rendered()
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": "c"}))
    assert rendered() == "c"
    (folder / "chat_template.jinja").write_bytes("d\r\ne".encode("utf-16"))
    assert rendered() == "d\ne"


@pytest.mark.parametrize(("source", "message"), [("{{ messages.pop() }}", "sandbox"), ("{% if %}", "line 1")])
def test_a_faulty_template_is_blamed_on_the_model(folder, configure, source, message):
    configure(chat_template=source)
    with pytest.raises(CheckpointError, match=message):
        Tokenizer.load(folder).encode_chat([user("hello")])


@pytest.mark.parametrize(
    ("chat", "message"),
    [
        ([], "at least one"),
        (["hello"], r"messages\[0\] is"),
        ([{"content": "hello"}], "role"),
        ([user(None)], "content"),
        ([user("\udc00")], "surrogate"),
        ([user([{"type": "image_url"}])], "image_url"),
        ([{"role": "assistant", "tool_calls": [{}]}], "a function with a name"),
        ([SYSTEM], "No user message"),
    ],
)
def test_bad_messages_are_refused(folder, chat, message):
    with pytest.raises(InvalidArgumentError, match=message):
        Tokenizer.load(folder).encode_chat(chat)
