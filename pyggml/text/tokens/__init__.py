"""Text to token ids and back. Start with base.py, which encodes and decodes.

vocabulary.py       a model's tokens, whichever files they came from
from_gguf.py        reads them from GGUF, with encoders.py; a new `tokenizer.ggml.pre` goes in pre_tokenizers.py
from_checkpoint.py  reads them from a checkpoint, with older_files.py if it has no tokenizer.json
export.py           writes them as GGUF's keys
gap_tokens.py       finds the tokens for filling in the middle of a file
escape.py           keeps a user's text from being read as control tokens
stream.py           decodes tokens as they come, and watches for stop strings
lengths.py          refuses a prompt that is far too long, before it is encoded
framing.py          prepares texts and pairs for an encoder such as BERT
"""
