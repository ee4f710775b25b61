"""The tokenizer, the chat format, detokenising and image preprocessing."""
