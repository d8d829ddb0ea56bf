"""The routes of llama-server that editors use.

infill.py    /infill, for llama.vim and llama.vscode
caution.py   the sampler that those ask for, which ends a suggestion where the model is unsure
props.py     /props
"""
