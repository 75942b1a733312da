"""What the tests share: tiny models, their tokenizer, and comparisons with transformers."""
