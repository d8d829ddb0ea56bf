"""Fine-tuning with LoRA. Start with run.py, which uses the others in this order:

rows.py         a row as people save it, to a chat or a text
examples.py     a file of rows, to token ids and which of them count
plan.py         the held-out rows, the batches and the learning rates
identity.py     what tells one run from another
output.py       the run's folder, and what may be replaced in it
checkpoints.py  a run that is not finished
adapter.py      the trainable factors, and PEFT's files (adapter_modules.py has PEFT's names)
loop.py         a step: gradients, clipping and AdamW
learner.py      one sequence's loss and gradient
"""
