import json

import pytest
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

SPECIAL = ["<unk>", "<s>", "</s>", "<|turn|>"]
CORPUS = ["the quick brown fox says hello world 123", "system user assistant tool: be brief, café"] * 4
TEMPLATE = """{{ bos_token }}
{%- if messages | selectattr('role', 'eq', 'user') | list | length == 0 %}
    {{- raise_exception('No user message') }}
{%- endif %}
{% if tools %}<|turn|>tools {{ tools | tojson }}{{ eos_token }}{% endif %}
{% for message in messages %}
    {% if message.role == 'hidden' %}{% continue %}{% endif %}
<|turn|>{{ message.role }}
{% generation %}{{ message.content | trim }}{% endgeneration %}
    {% for call in message.tool_calls or [] %}
{% for key, value in call.function.arguments.items() %}{{ key }}={{ value | tojson }}{% endfor %}
    {% endfor %}
{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}<|turn|>assistant {{ mood }}{{ strftime_now('%%') }}{% endif %}"""


def byte_level():
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    backend.train_from_iterator(
        CORPUS, trainers.BpeTrainer(special_tokens=SPECIAL, initial_alphabet=alphabet)
    )
    return backend


def sentencepiece():
    """Llama 2's layout: a normalizer that marks spaces, and a token for each byte."""
    trained = tokenizers.Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace()
    fixed = SPECIAL + [f"<0x{byte:02X}>" for byte in range(256)]
    trained.train_from_iterator(CORPUS, trainers.BpeTrainer(special_tokens=fixed))
    model = json.loads(trained.to_str())["model"]
    merges = [tuple(pair) for pair in model["merges"]]
    backend = tokenizers.Tokenizer(models.BPE(model["vocab"], merges, byte_fallback=True))
    backend.add_special_tokens(SPECIAL)
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [
        decoders.Replace("▁", " "),
        decoders.ByteFallback(),
        decoders.Fuse(),
        decoders.Strip(" ", left=1),
    ]
    backend.decoder = decoders.Sequence(steps)
    return backend


@pytest.fixture(params=[(byte_level, "PreTrainedTokenizerFast"), (sentencepiece, "LlamaTokenizer")])
def folder(request, tmp_path):
    """A small tokenizer that adds BOS, with truncation and padding left on in its file."""
    build, name = request.param
    backend = build()
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    backend.enable_truncation(4)
    backend.enable_padding(length=64, pad_token="<unk>")
    backend.save(str(tmp_path / "tokenizer.json"))
    settings = {"tokenizer_class": name, "bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    return tmp_path


@pytest.fixture
def configure(folder):
    def update(**settings):
        path = folder / "tokenizer_config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | settings))

    return update


@pytest.fixture
def merges_folder(tmp_path):
    byte_level().model.save(str(tmp_path))
    return tmp_path
