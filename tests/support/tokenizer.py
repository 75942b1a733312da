"""A tokenizer with a chat template, in which a byte's token id is its value."""

import json

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, processors

BOS, EOS, TURN = 256, 257, 258
TEMPLATE = """{{ bos_token }}
{%- if tools %}<|turn|>tools\n{{ tools | tojson }}{{ eos_token }}{% endif %}
{%- for message in messages %}<|turn|>{{ message.role }}\n{{ message.content }}{{ eos_token }}{% endfor %}
{%- if add_generation_prompt %}<|turn|>assistant\n{{ reply_start }}{% endif %}"""


def write_tokenizer(folder):
    # Byte-level tokenizers spell a printable byte as itself, and the others in order from U+0100.
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    stand_ins = (character for character in alphabet if ord(character) > 255)
    vocab = {chr(byte) if chr(byte) in alphabet else next(stand_ins): byte for byte in range(256)}
    backend = tokenizers.Tokenizer(models.BPE(vocab, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<s>", "</s>", "<|turn|>"])
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    backend.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<s>",
        "eos_token": "</s>",
        "chat_template": TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
