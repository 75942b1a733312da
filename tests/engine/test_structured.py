"""Structured output from Python. The tiny model is random, so only the constraint can make its text valid."""

import json
import re
import socket

import jsonschema
import pytest

from sennit import SamplingParams, StructuredOutputsParams
from sennit.engine.structured import MAX_GRAMMAR_CHARACTERS
from tests.support.checkpoints import copy_checkpoint
from tests.support.errors import refused

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "tags": {"type": "array", "items": {"$ref": "#/$defs/tag"}, "minItems": 1, "maxItems": 2},
    },
    "required": ["name", "age", "tags"],
    "additionalProperties": False,
    "$defs": {"tag": {"enum": ["é", 3, None]}},
}
CHOICES = ["yes", "yes, and", 'a "quote"\n\\', "🙂", "\x7f", ""]
REGEX = r"\d{3}/[a-f]{2,4}\n(é|\\)"
NO_WHITESPACE = dict.fromkeys(b" \t\r\n", -3.0)


def matches_schema(text):
    return jsonschema.Draft202012Validator(SCHEMA).is_valid(json.loads(text))


CONSTRAINTS = {
    "schema": ({"json": SCHEMA}, matches_schema),
    "schema as text": ({"json": json.dumps(SCHEMA)}, matches_schema),
    "regex": ({"regex": REGEX}, lambda text: re.fullmatch(REGEX, text, re.ASCII)),
    "choice": ({"choice": CHOICES}, lambda text: text in CHOICES),
    "grammar": (
        {"grammar": 'start: "(" start ")" | /[xy]/'},
        lambda text: re.fullmatch(r"\(*[xy]\)*", text) and text.count("(") == text.count(")"),
    ),
}


def constrained(constraint, **options):
    options = {"max_tokens": 240, "seed": 0, "logit_bias": NO_WHITESPACE, **options}
    return SamplingParams(structured_outputs=StructuredOutputsParams(**constraint), **options)


def sample(llm, constraint, **options):
    return llm.generate("Go", constrained(constraint, **options))[0].outputs


@pytest.mark.parametrize("name", CONSTRAINTS)
def test_each_of_several_samples_obeys_the_constraint(llm, name):
    constraint, is_valid = CONSTRAINTS[name]
    outputs = sample(llm, constraint, n=8, temperature=2)
    assert all(output.finish_reason == "stop" and is_valid(output.text) for output in outputs)
    assert len({output.text for output in outputs}) > 1


def test_json_object_gives_an_object(llm):
    outputs = sample(llm, {"json_object": True}, n=8, logit_bias={ord('"'): 6, ord("}"): 6, ord("]"): 6})
    objects = [json.loads(output.text) for output in outputs]
    assert all(isinstance(value, dict) for value in objects)
    assert any(objects)


@pytest.mark.parametrize("text", CHOICES)
def test_a_choice_is_taken_literally(llm, text):
    assert sample(llm, {"choice": [text]})[0].text == text


@pytest.mark.parametrize("options", [{"temperature": 0}, {"top_k": 2}, {"top_p": 0.01}, {"min_p": 0.9}])
def test_filters_choose_among_the_allowed_tokens(llm, options):
    assert re.fullmatch("[ab]{5}", sample(llm, {"regex": "[ab]{5}"}, **options)[0].text)


def test_a_model_that_prefers_whitespace_still_finishes(llm):
    schema = {"type": "array", "maxItems": 0, "x-guidance": {"whitespace_pattern": " +"}}
    [output] = sample(llm, {"json": schema}, logit_bias={ord(" "): 50})
    assert output.finish_reason == "stop"
    assert output.text == "[" + " " * 40 + "]"


def test_a_reply_cut_short_says_so(llm):
    [output] = sample(llm, {"regex": "a{9}"}, max_tokens=4)
    assert (output.text, output.finish_reason) == ("aaaa", "length")


def test_a_stream_is_constrained_too(llm):
    params = constrained({"json": SCHEMA})
    assert "".join(delta.text for delta in llm.stream("Go", params)) == sample(llm, {"json": SCHEMA})[0].text


@pytest.mark.parametrize("name", ["llama", "qwen3_5"])
def test_a_batch_gives_what_each_request_gives_alone(open_llm, name):
    def summary(result):
        return [(output.token_ids, output.cumulative_logprob) for output in result.outputs]

    llm = open_llm(name, max_num_batched_tokens=7)
    params = [constrained(constraint, n=2, logprobs=0) for constraint, _ in CONSTRAINTS.values()]
    params.append(SamplingParams(seed=1, logprobs=0))
    prompts = [f"Prompt {'x' * i}" for i in range(len(params))]
    alone = [summary(llm.generate(*job)[0]) for job in zip(prompts, params, strict=True)]
    assert [summary(result) for result in llm.generate(prompts, params)] == alone


def nested(depth):
    schema = {}
    for _ in range(depth):
        schema = {"items": schema}
    return schema


@pytest.mark.parametrize(
    ("constraint", "cause"),
    [
        ({}, "has nothing"),
        ({"regex": "a", "choice": ["a"]}, "has regex and choice"),
        ({"json": 3}, "expected a JSON schema"),
        ({"json": "{"}, "isn't a JSON schema"),
        ({"json": "null"}, "isn't a JSON schema"),
        ({"json": "[]"}, "isn't a JSON schema"),
        ({"json": {"const": float("nan")}}, "isn't a JSON schema"),
        ({"json": {"const": {1}}}, "isn't a JSON schema"),
        ({"json": nested(5000)}, "isn't a JSON schema"),
        ({"json": nested(300)}, "can't be enforced"),
        ({"json": {"type": "text"}}, "can't be enforced"),
        ({"json": {"type": "integer", "minimum": 2, "maximum": 1}}, "can't be enforced"),
        ({"json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json": {"uniqueItems": True, "x-guidance": {"lenient": True}}}, "uniqueItems"),
        ({"json": {"$ref": "#/$defs/missing"}}, "can't be enforced"),
        ({"json": {"$ref": "#"}}, "can't be enforced"),
        ({"json_object": 1}, "expected True"),
        ({"regex": "("}, "can't be enforced"),
        ({"regex": "a(?=b)"}, "can't be enforced"),
        ({"regex": "a\\"}, "lone backslash"),
        ({"regex": "\ud800"}, "surrogate"),
        ({"choice": []}, "a list of strings"),
        ({"choice": "ab"}, "a list of strings"),
        ({"choice": ["\ud800"]}, "surrogate"),
        ({"grammar": "start: missing"}, "can't be enforced"),
        ({"grammar": "start: <|no_such_token|>"}, "can't be enforced"),
        ({"grammar": ""}, "can't be enforced"),
        ({"grammar": "x" * (MAX_GRAMMAR_CHARACTERS + 1)}, f"at most {MAX_GRAMMAR_CHARACTERS}"),
    ],
)
def test_a_bad_constraint_is_refused_in_one_line(llm, capfd, constraint, cause):
    with refused(cause):
        sample(llm, constraint)
    assert not capfd.readouterr().err
    assert sample(llm, {"choice": ["ok"]})[0].text == "ok"


def test_a_reference_outside_the_schema_is_refused_and_never_fetched(llm, tmp_path):
    (path := tmp_path / "schema.json").write_text('{"type": "null"}')
    with socket.create_server(("127.0.0.1", 0)) as server:
        for address in (f"http://127.0.0.1:{server.getsockname()[1]}/schema.json", path.as_uri()):
            with refused("can't be enforced"):
                sample(llm, {"json": {"$ref": address}})
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_a_constraint_needs_a_tokenizer(open_llm, tmp_path):
    for path in copy_checkpoint(tmp_path).glob("tokenizer*"):
        path.unlink()
    with refused("structured output"):
        open_llm(tmp_path).generate([1, 2], constrained({"regex": "a"}))
