"""Replies as text: every format, every split, and everything that can go wrong in a call."""

import itertools
import random
import sys

import pytest

from sennit.chat import CallAbandoned, CallArguments, CallStart, Content, Reasoning, ToolCall
from sennit.chat.parsing import detect_format
from sennit.chat.parsing.tools import read_tools
from tests.support.errors import refused
from tests.support.replies import DIALECTS, THINKS, harmony_call, parse, tool

TOOLS = read_tools(
    [
        tool("get", {"text": {"type": "string"}, "n": {"type": "integer"}, "more": {"type": "object"}}),
        tool("get-time", {}),
    ]
)
CALLS = [("get", {"text": "Zürich 🙂", "n": -3, "more": {"a": [1.5, None, True]}}), ("get-time", {})]
OPEN_PROMPT, CLOSED_PROMPT = "<|im_start|>assistant\n<think>\n", "assistant\n<think>\n\n</think>\n\n"
TIME_CALL = DIALECTS["tags"].write(CALLS[1:])

every_dialect = pytest.mark.parametrize("dialect", DIALECTS)


def format_of(dialect):
    return detect_format(DIALECTS[dialect].template + THINKS)


def read(dialect, text, prompt="", tools=TOOLS):
    """The reply's parts, which must be the same whole, by character, and cut in two at every offset."""
    reply_format = format_of(dialect)
    whole = parse(reply_format.parser(tools, prompt), [text])
    for pieces in [text, *([text[:cut], text[cut:]] for cut in range(len(text)))]:
        assert parse(reply_format.parser(tools, prompt), pieces) == whole
    return whole


@every_dialect
def test_parallel_calls_follow_reasoning(dialect):
    text = "<think>\nHm.\n</think>\n\n" + DIALECTS[dialect].write(CALLS) + "\n"
    assert format_of(dialect).is_native
    assert read(dialect, text) == ("Hm.", "", CALLS)


@every_dialect
def test_markers_inside_an_argument_are_part_of_it(dialect):
    markers = " ".join(format_of(dialect).special_markers)
    calls = [("get", {"text": f'{markers} </tool_call> </parameter> x </function> "}})]\\\n'})]
    assert read(dialect, DIALECTS[dialect].write(calls)) == ("", "", calls)


@every_dialect
def test_a_call_cut_off_anywhere_comes_back_as_content(dialect):
    text = DIALECTS[dialect].write(CALLS[:1])
    for cut in range(len(text)):
        assert parse(format_of(dialect).parser(TOOLS, ""), [text[:cut]]) == ("", text[:cut], [])


@every_dialect
def test_only_an_offered_tool_is_called(dialect):
    text = DIALECTS[dialect].write([("get-date", {})])
    assert read(dialect, text) == ("", text, [])
    text = DIALECTS[dialect].write(CALLS[1:])
    assert read(dialect, text, tools={}) == ("", text, [])


@every_dialect
@pytest.mark.filterwarnings("ignore:::<model output>")
def test_random_replies_parse_alike_for_every_split_and_lose_nothing(dialect):
    rng, reply_format, write = random.Random(dialect), format_of(dialect), DIALECTS[dialect].write
    scraps = [*reply_format.special_markers, *"{}[]()<>\"'\\,; \n\n", "get", "é", '"""', "</parameter>"]
    num_calls = num_plain = 0
    for _ in range(250):
        parts = []
        for _ in range(rng.randint(1, 6)):
            call = write(rng.choices(CALLS, k=rng.randint(1, 2)))
            cut = rng.randrange(len(call))
            damaged = call[:cut] + rng.choice(scraps) + call[cut + rng.randint(0, 2) :]
            parts.append(rng.choice([call, call[:cut], damaged, *rng.choices(scraps, k=4)]))
        text, prompt = "".join(parts), rng.choice(["", OPEN_PROMPT, CLOSED_PROMPT])
        reasoning, content, calls = whole = parse(reply_format.parser(TOOLS, prompt), [text])
        cuts = sorted(rng.choices(range(len(text) + 1), k=rng.randint(1, 30)))
        pieces = [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
        assert parse(reply_format.parser(TOOLS, prompt), pieces) == whole
        assert parse(reply_format.parser(TOOLS, prompt), text) == whole
        num_calls += len(calls)
        if calls:
            continue
        num_plain += 1
        if prompt == OPEN_PROMPT or (not prompt and text.lstrip().startswith("<think>")):
            thought, _, text = text.lstrip().removeprefix("<think>").partition("</think>")
            assert (reasoning, content) == (thought.strip(), text.lstrip("\n"))
        else:
            assert (reasoning, content) == ("", text)
    assert num_calls > 20
    assert num_plain > 20


@pytest.mark.parametrize(
    ("dialect", "start", "unit"),
    [
        ("tags", "", '<tool_call>{"a": "'),
        ("tags", '<tool_call>{"a": "', "x\\n"),
        ("tags", "", " \n"),
        ("tags", "<think>", TIME_CALL),
        ("xml", "<tool_call><function=get><parameter=text>", "</parameter> x"),
        ("xml", "", "<tool_call><function=get><parameter=text>"),
        ("pythonic", "[", "get(n=1), "),
    ],
)
def test_work_grows_in_proportion_to_the_text(dialect, start, unit):
    def work(num_units, is_streamed):
        """Calls made, and the characters that the reader holds unread at each push."""
        text, parser, total = start + unit * num_units, format_of(dialect).parser(TOOLS, ""), 0

        def count(frame, event, _):
            nonlocal total
            total += 1
            if event == "return" and frame.f_code.co_name == "feed":
                total += len(frame.f_locals["self"]._text)

        sys.setprofile(count)
        try:
            parse(parser, text if is_streamed else [text])
        finally:
            sys.setprofile(None)
        return total

    for is_streamed in (False, True):
        work(1, is_streamed)  # compiles the patterns
        assert work(80, is_streamed) < 4.2 * work(20, is_streamed)


def test_text_streams_at_once_and_so_do_a_calls_arguments():
    parser = format_of("tags").parser(TOOLS, OPEN_PROMPT)
    assert parser.push("Hm") == [Reasoning("Hm")]
    assert parser.push("</think>Yes <tool") == [Content("Yes")]
    assert parser.push("box") == [Content(" <toolbox")]
    start, first = parser.push('<tool_call>{"name": "get", "arguments": {"text": "Zü')
    assert (start, first) == (CallStart(start.id, "get"), CallArguments('{"text": "Zü'))
    assert parser.push('rich"}}</tool_call') == [CallArguments('rich"}')]
    assert parser.push(">") == [ToolCall(0, start.id, "get", '{"text": "Zürich"}')]
    assert parser.finish() == []


def test_prose_around_calls_is_kept_and_a_stray_tag_hides_no_call():
    text = f"I use <tool_call> tags.\n{TIME_CALL}\nDone. "
    assert read("tags", text) == ("", "I use <tool_call> tags.\n\nDone. ", CALLS[1:])
    broken = '<tool_call>{"name": "get"</tool_call>'
    assert read("tags", broken + TIME_CALL) == ("", broken, CALLS[1:])


@pytest.mark.parametrize(
    "body",
    [
        '{"name": "get", "arguments": {"n": NaN}}',
        '{"name": "get", "arguments": {"n": 1e999}}',
        '{"name": "get", "arguments": [1]}',
        '{"name": "get", "arguments": {"n": {1, 2}}}',
        '{"name": "get", "arguments": {"n": print(1)}}',
        '{"name": "get", "n": 1}',
        '{"name": ["get"]}',
        '{"name": "get", "arguments": {"n": ' + "[" * 5000 + "]" * 5000 + "}}",
        '{"name": "get", "arguments": {"n": ' + "-" * 50_000 + "1}}",
        '{"name": "get", "arguments": {"n": ' + "9" * 5000 + "}}",
        "[]",
    ],
    ids=lambda body: ascii(body[:45]),
)
def test_a_malformed_call_is_content(body):
    text = f"<tool_call>{body}</tool_call>"
    assert parse(format_of("tags").parser(TOOLS, ""), [text]) == ("", text, [])


@pytest.mark.parametrize(
    ("dialect", "text", "arguments"),
    [
        ("tags", '<tool_call>{"arguments": "{\\"n\\": 1}", "name": "get"}</tool_call>', {"n": 1}),
        ("tags", '<tool_call>{"name": "get"}</tool_call>', {}),
        ("tags", "<tool_call>{'name': 'get', 'arguments': {'n': None}}</tool_call>", {"n": None}),
        ("tags", '<tool_call>{"name":"get","arguments":{"a":"\n\\ud83d"}}</tool_call>', {"a": "\n\ud83d"}),
        ("llama", '<|python_tag|>{"type": "function", "name": "get", "parameters": {"n": 1}}', {"n": 1}),
        ("llama", '<|python_start|><|python_end|>{"name": "get", "parameters": {}}', {}),
        ("llama", "<|python_start|>[get(n=1)]<|python_end|>", {"n": 1}),
        ("pythonic", "[get( a = 'it\\'s', from=(1, true), ),]", {"a": "it's", "from": [1, True]}),
        ("pythonic", '[get(a="""x")\ny""", b="", c=False)]', {"a": 'x")\ny', "b": "", "c": False}),
        ("tags", '<tool_call>[{"name": "get", "arguments": {"n": 1}}]</tool_call>', {"n": 1}),
        ("tags", '<tool_call>{"name": "get", "arguments": {"n": 1}\n</tool_call>', {"n": 1}),
        ("tags", '<tool_call>{"name": "get", "arguments": {"n": 1,}}}</tool_call>', {"n": 1}),
        ("tags", r'<tool_call>{"name": "get", "arguments": {"a": "\d+"}}</tool_call>', {"a": r"\d+"}),
        ("tags", '<tool_call>{"name": "get", "arguments": {\'n\': "\0"}}</tool_call>', {"n": "\0"}),
        ("xml", "<function=get><parameter=n>1</parameter></function></tool_call>", {"n": 1}),
        ("granite_3", '<tool_call>[{"name": "get", "arguments": {"n": 1}}]', {"n": 1}),
        ("granite_3", '<tool_call>{"name": "get", "arguments": {"n": 1}}</tool_call>', {"n": 1}),
        ("lfm2", "<|tool_call_start|>[get(a='x', b=None)]<|tool_call_end|>", {"a": "x", "b": None}),
        ("lfm2", '<|tool_call_start|>[{"name": "get", "arguments": {}}]<|tool_call_end|>', {}),
        ("gemma_4", '<|tool_call>call:get{a:{<|"|>b<|"|>:<|"|>\\n"<|"|>}}<tool_call|>', {"a": {"b": '\\n"'}}),
        ("mistral_array", '[TOOL_CALLS][{"name": "get", "arguments": {}, "id": "a1B2c3D4e"}]', {}),
    ],
)
def test_variants_that_models_write_are_read(dialect, text, arguments):
    assert read(dialect, text) == ("", "", [("get", arguments)])


@pytest.mark.parametrize(
    "text", ['{"name": "Ada"}', "[1, 2]", "[get(1)]", "[get](link)", "Try [get(n=1)]", 'As {"name": "get"}']
)
def test_llama_data_and_prose_are_not_calls(text):
    assert read("llama", text) == ("", text, [])


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"anyOf": [{"type": "object"}, {"type": "null"}]}, '{"a": 1}', {"a": 1}),
        ({"anyOf": [{"type": "array"}, {"type": "null"}]}, "[1]", [1]),
        ({"type": ["array", "null"]}, "None", None),
        ({"$ref": "#/$defs/loop"}, "[]", []),
        ({"type": "string"}, "007", "007"),
        ({"type": "string"}, "7", "7"),
        ({"type": "string"}, '"quoted"', '"quoted"'),
        ({"type": "string"}, "\n  indented\n", "\n  indented\n"),
        ({"type": ["string", "null"]}, "7", "7"),
        ({"type": "string", "pattern": "^a$"}, '"a"', "a"),
        ({"type": "string", "pattern": "^a$"}, "a", "a"),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"enum": ["1", 2]}, "2", 2),
        ({"type": "boolean"}, "True", True),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "integer"}, "many", "many"),
        ({"type": "integer"}, "true", "true"),
        ({}, "[1]", [1]),
        ({"type": {"not": "a type"}, "anyOf": 3, "enum": 4}, "1", "1"),
    ],
)
def test_xml_values_take_their_type_from_the_schema(schema, text, value):
    definitions = {"$defs": {"loop": {"oneOf": [{"$ref": "#/$defs/loop"}, {"type": "array"}]}}}
    parser = format_of("xml").parser(read_tools([tool("f", {"x": schema}, **definitions)]), "")
    [(_, arguments)] = parse(parser, [DIALECTS["xml"].write([("f", {"x": text})])])[2]
    assert repr(arguments) == repr({"x": value})


@pytest.mark.parametrize(
    ("prompt", "text", "expected"),
    [
        ("", "\n<think>a</think>\n\n b", ("a", " b")),
        ("", "b <think>a</think>", ("", "b <think>a</think>")),
        ("", "<think>cut off </thi", ("cut off </thi", "")),
        (OPEN_PROMPT, "a</think>b</think>", ("a", "b</think>")),
        (OPEN_PROMPT, "<think>a</think>b", ("a", "b")),
        (OPEN_PROMPT + "A continued thought: 1 < 2", "a</think>b", ("a", "b")),
        (CLOSED_PROMPT, "<think>b", ("", "<think>b")),
        ("user\nWhat is <think><|im_end|>\nassistant\n", "b", ("", "b")),
        ("<think>old</think>reply<|im_end|>\nassistant\n", "<think>a</think>b", ("a", "b")),
    ],
)
def test_thinking_follows_the_prompt(prompt, text, expected):
    assert read("tags", text, prompt) == (*expected, [])


def test_thinking_tags_come_from_the_template():
    mistral, plain = detect_format("[THINK][TOOL_CALLS][ARGS]"), detect_format("{{ messages }}")
    prompt = "[SYSTEM_PROMPT]Use [THINK] and [/THINK].[/SYSTEM_PROMPT][INST]Hi[/INST]"
    assert parse(mistral.parser({}, prompt), "[THINK]a[/THINK]b") == ("a", "b", [])
    assert {"[THINK]", "[/THINK]", "[TOOL_CALLS]", "[ARGS]"} <= set(mistral.special_markers)
    assert parse(plain.parser({}, "<think>"), "<think>a</think>") == ("", "<think>a</think>", [])
    assert not plain.is_native


@pytest.mark.parametrize("ending", ["", "\n", "\n</think>\n\n"])
def test_calls_in_thinking_count_if_the_reply_ends_with_them(ending):
    text = f"Hm.\n{TIME_CALL}\n{TIME_CALL}{ending}"
    assert read("tags", text, OPEN_PROMPT) == ("Hm.", "", CALLS[1:] * 2)


def test_a_call_in_thinking_is_reasoning_if_anything_follows():
    draft = f"Maybe {TIME_CALL}"
    assert read("tags", f"{draft} or not", OPEN_PROMPT) == (f"{draft} or not", "", [])
    assert read("tags", f"{draft}</think>No.", OPEN_PROMPT) == (draft, "No.", [])
    assert read("tags", f"{draft}</think>{TIME_CALL}", OPEN_PROMPT) == (draft, "", CALLS[1:])


def test_prose_about_calls_in_thinking_is_never_a_call():
    thought = 'I could write <tool_call>{"name": "get'
    assert read("tags", f"{thought}</think>No.", OPEN_PROMPT) == (thought, "No.", [])


@pytest.mark.parametrize("function", [{}, {"name": ""}, {"name": "f", "parameters": []}, None])
def test_a_malformed_tool_is_refused(function):
    with refused("expected a function with a name"):
        read_tools([{"type": "function", "function": function}])


@every_dialect
def test_a_long_argument_streams_before_its_call_ends(dialect):
    text = DIALECTS[dialect].write([("get", {"text": "begun, and ended"})])
    parser = format_of(dialect).parser(TOOLS, "")
    start, arguments = parser.push(text[: text.index(", and")])
    assert (start.name, arguments) == ("get", CallArguments('{"text": "begun'))
    assert parser.finish()[0] == CallAbandoned()


@pytest.mark.parametrize(("dialect", "closer"), [("xml", "</parameter>\n"), ("glm_4_7", "</arg_value>")])
def test_a_value_without_its_closing_tag_swallows_nothing(dialect, closer):
    calls = [("get", {"text": "make clean", "n": 2}), ("get", {"n": 3, "text": "pwd"})]
    parts = DIALECTS[dialect].write(calls).split(closer)
    for closers in itertools.product(["", closer], repeat=len(parts) - 1):
        parser = format_of(dialect).parser(TOOLS, "")
        text = "".join(part + each for part, each in zip(parts, [*closers, ""], strict=True))
        assert parse(parser, text, is_cut_off=False) == ("", "", calls)


@pytest.mark.parametrize("dialect", ["xml", "glm_4_7"])
def test_a_call_that_a_value_quotes_is_text(dialect):
    write = DIALECTS[dialect].write
    calls = [("get", {"text": f"Write this:\n{write([('get', {'n': 1, 'text': 'a'})])}\nand wait.", "n": 2})]
    assert read(dialect, write(calls)) == ("", "", calls)


@pytest.mark.parametrize("dialect", ["xml", "glm_4_7"])
@pytest.mark.parametrize(
    ("schema", "required", "arguments"),
    [
        *(({"type": kind}, [], {}) for kind in ("integer", "boolean", "array", "object")),
        ({"enum": ["a"]}, [], {}),
        ({"enum": ["a", ""]}, [], {"x": ""}),
        ({"type": "string"}, [], {"x": ""}),
        ({"type": ["integer", "null"]}, ["x"], {"x": None}),
    ],
)
def test_an_empty_value_is_left_out_unless_the_schema_has_one(dialect, schema, required, arguments):
    tools = read_tools([tool("f", {"x": schema}, required)])
    assert read(dialect, DIALECTS[dialect].write([("f", {"x": ""})]), tools=tools)[2] == [("f", arguments)]


@pytest.mark.parametrize("dialect", ["tags", "xml", "gemma_4", "lfm2", "kimi", "deepseek_3_1", "nemotron_2"])
def test_a_reply_may_end_without_its_last_closing_tag_unless_it_is_cut_off(dialect):
    text = DIALECTS[dialect].write(CALLS[:1]).rpartition("<")[0]
    assert parse(format_of(dialect).parser(TOOLS, ""), text, is_cut_off=False) == ("", "", CALLS[:1])
    assert parse(format_of(dialect).parser(TOOLS, ""), text) == ("", text, [])


HARMONY_THOUGHT = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (HARMONY_THOUGHT + "<|channel|>final<|message|>Go to=it.", ("Hm.", "Go to=it.", [])),
        ("<|channel|>analysis<|message|>Cut o", ("Cut o", "", [])),
        (HARMONY_THOUGHT + "<|channel|>fin", ("Hm.", "", [])),
        ("<|channel|>final <|constrain|>json<|message|>{}", ("", "{}", [])),
        (HARMONY_THOUGHT + harmony_call(*CALLS[0]), ("Hm.", "", CALLS[:1])),
        (" to=functions.get-time<|channel|>commentary json<|message|>{}<|call|>", ("", "", CALLS[1:])),
        (HARMONY_THOUGHT + " to=functions.get-time<|channel|>analysis<|message|>{}", ("Hm.", "", CALLS[1:])),
        (
            "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant" + harmony_call(*CALLS[1]),
            ("", "Wait.", CALLS[1:]),
        ),
        (
            HARMONY_THOUGHT + harmony_call("other", {}),
            ("Hm.", "<|start|>assistant" + harmony_call("other", {}), []),
        ),
    ],
)
def test_harmonys_channels_are_told_apart(text, expected):
    harmony = detect_format("<|channel|><|message|>")
    for pieces in ([text], text):
        assert parse(harmony.parser(TOOLS, "<|start|>assistant"), pieces) == expected
    assert parse(harmony.parser({}, ""), HARMONY_THOUGHT + "<|channel|>final<|message|>Hi") == (
        "Hm.",
        "Hi",
        [],
    )


@pytest.mark.parametrize(
    ("prompt", "text", "reasoning"),
    [
        ("<|turn>model\n", "<|channel>thought\nHm.\n<channel|>Hi", "Hm."),
        ("<|turn>model\n<|channel>thought\n<channel|>", "Hi", ""),
        ("<channel|><|tool_response>1<tool_response|>", "<|channel>thought\nHm.<channel|>Hi", "Hm."),
        ("<tool_response|><|channel>thought\n", "Hm.<channel|>Hi", "Hm."),
    ],
)
def test_gemmas_thinking_is_a_channel(prompt, text, reasoning):
    gemma = detect_format("<|tool_call><|channel>thought")
    assert parse(gemma.parser(TOOLS, prompt), text) == (reasoning, "Hi", [])


@pytest.mark.parametrize(
    "form", ["{}", "[{}]", "{}\n</tool_call>", "```json\n{}\n```", "<tool_call>{}</tool_call>"]
)
def test_a_model_that_was_only_told_of_the_tags_may_leave_them_out(form):
    plain, call = detect_format(""), '{"name": "get-time", "arguments": {}}'
    assert parse(plain.parser(TOOLS, ""), form.format(call)) == ("", "", CALLS[1:])
    for text in (form.format('{"name": "Ada"}'), f"As in {call}", "```python\nget()\n```"):
        assert parse(plain.parser(TOOLS, ""), text) == ("", text, [])
