"""The patterns that cut text into words before byte-level BPE, by the names that GGUF files give them."""

from dataclasses import dataclass

import tokenizers
from tokenizers import decoders, pre_tokenizers

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"


def _words(digits: str, letters: str = r"\p{L}") -> str:
    return rf"{_CONTRACTION}|{_LEAD}[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def _cased_words(digits: str, ending: str, after_symbols: str, only: str = "") -> str:
    """A capital starts a new word."""
    upper, lower = (f"[{letters}&&{only}]" if only else letters for letters in (_UPPER, _LOWER))
    words = f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[{after_symbols}]*|{_SPACES}"


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
QWEN2_WORDS = _words(_DIGIT)
QWEN35_WORDS = _words(_DIGIT, r"\p{L}\p{M}")
KIMI_WORDS = r"\p{Han}+|" + _cased_words(_THREE_DIGITS, f"{_CONTRACTION}?", r"\r\n", only=r"[^\p{Han}]")
_DEEPSEEK_V3 = (
    _THREE_DIGITS,
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
)
_DEEPSEEK_SCRIPTS = "[\u0800-\u9fa5\uac00-\ud7ff]+"


@dataclass(frozen=True)
class Splitting:
    patterns: tuple[str, ...]  # each cuts the pieces that the one before left
    whole_words: bool = False  # a word of the vocabulary is one token, whatever the merges would make of it
    adds_bos: bool = False  # unless the file says
    composes: bool = False  # NFC, unless the file says


_NAMED = {
    "gpt-2 roberta-bpe phi-2 mpt olmo jais trillion granite-docling gigachat a.x-4.0 mellum exaone4": Splitting(
        (_GPT2,)
    ),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": Splitting((_DIGIT, _GPT2)),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2": Splitting(
        (_words(_THREE_DIGITS),), whole_words=True, adds_bos=True
    ),
    "glm4 glm5": Splitting((_words(_THREE_DIGITS),), whole_words=True),
    "dbrx smaug-bpe chatglm-bpe": Splitting((_words(_THREE_DIGITS),)),
    "qwen2 deepseek-r1-qwen": Splitting((QWEN2_WORDS,), composes=True),
    "kormo megrez stablelm2 hunyuan solar-open grok-2": Splitting((QWEN2_WORDS,)),
    "qwen35": Splitting((QWEN35_WORDS,)),
    "gpt-4o llama4 kanana2 minimax-m2": Splitting(
        (_cased_words(_THREE_DIGITS, f"{_CONTRACTION}?", r"\r\n/"),)
    ),
    "tekken pixtral": Splitting((_cased_words(_DIGIT, "", r"\r\n/"),), whole_words=True, adds_bos=True),
    "kimi-k2": Splitting((KIMI_WORDS,), whole_words=True),
    "deepseek-v3 hunyuan-dense": Splitting(_DEEPSEEK_V3),
    "deepseek-coder": Splitting((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_SCRIPTS, _DIGIT)),
    "deepseek-llm": Splitting(
        (
            r"[\r\n]",
            r"\s?[\p{Lu}\p{Ll}\p{Lt}]+",
            "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
            r"\s+\z",
            _DEEPSEEK_SCRIPTS,
            r"\p{N}+",
        )
    ),
    "falcon": Splitting((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "default": Splitting((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
}
SPLITTINGS = {name: splitting for names, splitting in _NAMED.items() for name in names.split()}


def byte_level_splitter(*patterns: str, add_prefix_space: bool = False) -> pre_tokenizers.PreTokenizer:
    steps = [pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated") for pattern in patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=add_prefix_space, use_regex=False)
    return pre_tokenizers.Sequence([*steps, to_bytes])


def split_like_xlm_roberta(backend: tokenizers.Tokenizer, *, add_prefix_space: bool) -> None:
    """Any run of white space is one space, and none ends a text."""
    scheme = "always" if add_prefix_space else "never"
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace(prepend_scheme=scheme)]
    )
    backend.decoder = decoders.Metaspace(prepend_scheme=scheme)
