"""Tells from a chat template how its model writes reasoning and tool calls."""

from functools import lru_cache

from sennit.chat.parsing.formats import ReplyFormat
from sennit.chat.parsing.harmony import HarmonyFormat
from sennit.chat.parsing.json_calls import (
    DeepSeekSections,
    JsonArray,
    JsonInTags,
    KimiSections,
    MistralArgs,
    MistralArray,
)
from sennit.chat.parsing.keyword_calls import GemmaCalls, LiquidPythonic, LlamaJson, LlamaPythonic
from sennit.chat.parsing.syntax import CallSyntax
from sennit.chat.parsing.xml_calls import GlmXml, QwenXml

# The first row whose signs are all in the template.
_SYNTAXES: tuple[tuple[tuple[str, ...], CallSyntax], ...] = (
    (("<tool_call>", "<function="), QwenXml()),
    (("<tool_call>", "</arg_key><arg_value>"), GlmXml(gap="")),
    (("<tool_call>", "<arg_key>"), GlmXml(gap="\n")),
    (("<tool_call>",), JsonInTags()),
    (("<|tool_call>",), GemmaCalls()),
    (("<|tool_calls_section_begin|>",), KimiSections()),
    (("tool_declare",), KimiSections()),
    ((*DeepSeekSections.openers, "```json"), DeepSeekSections(is_fenced=True)),
    (DeepSeekSections.openers, DeepSeekSections(is_fenced=False)),
    (("[TOOL_CALLS]", "[CALL_ID]"), MistralArgs(has_ids=True)),
    (("[TOOL_CALLS]", "[ARGS]"), MistralArgs(has_ids=False)),
    (("[TOOL_CALLS]",), MistralArray()),
    # Granite 3.1 spells its marker in plain text.
    (("<|tool_call|>", "<|start_of_role|>"), JsonArray("<|tool_call|>", "<tool_call>")),
    (("<TOOLCALL>",), JsonArray("<TOOLCALL>", closer="</TOOLCALL>")),
    (("<|tool_call_start|>",), LiquidPythonic()),
    (("<|tool_list_start|>",), LiquidPythonic()),
    (("List of tools: [",), LiquidPythonic()),
    (("func_name1(",), LlamaPythonic()),
    (("ipython", '"parameters"'), LlamaJson()),
)
_THINKING_TAGS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"), ("<|channel>thought", "<channel|>"))


@lru_cache(maxsize=16)
def detect_format(chat_template: str) -> ReplyFormat:
    source = chat_template.replace('\\"', '"')
    if "<|channel|>" in source and "<|message|>" in source:
        return HarmonyFormat()
    return ReplyFormat(
        next((syntax for signs, syntax in _SYNTAXES if all(sign in source for sign in signs)), None),
        next((tags for tags in _THINKING_TAGS if any(tag in source for tag in tags)), None),
    )
