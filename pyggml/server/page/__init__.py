"""The chat page at /. The browser gets the files in static/ as they are, starting with index.html and main.js.

routes.py     the files with their security headers, the list of models, and Markdown
answers.py    /page/chat: an answer as the events that the page shows
spans.py      which tokens spell which characters of a thought or an answer
markdown.py   a model's text as HTML that can do nothing
"""
