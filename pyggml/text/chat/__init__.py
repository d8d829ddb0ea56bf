"""A conversation becomes a prompt (start with prompt.py), and a model's tokens become an answer (answer.py).

messages.py     checks messages, and rewrites those that a template cannot take
pictures.py     carries pictures through a template
chat_format.py  learns from a template how its model writes; it starts with a worked example
                (its parts are probes.py, thoughts.py and call_study.py)
writer.py       has a template write a conversation, in which the caller's text stays text
template.py     renders a template
exchanges.py    cuts a finished conversation into what the model saw and what it said, for training
"""
