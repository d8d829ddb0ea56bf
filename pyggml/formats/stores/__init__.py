"""Where models are found. Start at locate.py, which turns whatever names a model into a path.

listing.py        lists the models that are here and can be run
removal.py        removes a model from the hub's cache
drafts.py         finds the draft head that lies beside a model
hub.py            downloads from the Hugging Face hub
downloads.py      fetches one file, and resumes
hub_cache.py      says whether another program's partial download will do
rehearsal.py      compiles kernels during a download
ollama.py         reads Ollama's store
go_template.py    translates Ollama's chat templates
"""
