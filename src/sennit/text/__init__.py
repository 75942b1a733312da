"""From text and chats to token ids, and back."""

from sennit.text.chat import ChatPrompt
from sennit.text.detokenizer import Detokenizer
from sennit.text.end_tokens import end_token_ids
from sennit.text.tokenizer import Tokenizer

__all__ = ["ChatPrompt", "Detokenizer", "Tokenizer", "end_token_ids"]
