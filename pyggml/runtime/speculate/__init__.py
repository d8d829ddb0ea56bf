"""Drafts: where guesses come from, and how many are worth checking.

drafting.py                   what `draft=` means
drafts.py                     prices and odds, and looking guesses up in the text
guessing.py, shortlist.py     asking a network, which is one of these:
draft_head.py, draft_model.py a head on the model's own state, or a smaller model
"""
