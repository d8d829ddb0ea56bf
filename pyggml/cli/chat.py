"""`pyggml chat`."""

from __future__ import annotations

import json
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit

import pyggml as gg
from pyggml.cli.answers import note_ending, note_start, texts_of
from pyggml.cli.command import EXPECTED, report
from pyggml.cli.inputs import read_picture
from pyggml.cli.options import (
    ChatTemplate,
    Drafts,
    ModelOptions,
    PromptsOnDisk,
    ReasoningFormat,
    Sampling,
    System,
    Vision,
)
from pyggml.cli.terminal import note, show
from pyggml.runtime.engine.prompts import counted_ids, encode

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NOTE_VERSION = 2  # of the conversation that /save keeps beside the cache; version 1 had no pictures
MAX_SAVED_BYTES = 64 << 20  # of pictures: in base64 they go in the file's header, which holds 100 MB

HELP = """\
/image FILE    add a picture to your next message
/clear         forget the conversation, but keep the system prompt
/system TEXT   set the system prompt; alone, show it
/save FILE     save the conversation with its cache
/load FILE     go on with a saved conversation
/help          show this
/exit          leave, as Ctrl-D does
Ctrl-C stops an answer. Alt-Enter starts a new line. Begin with // to send a message that starts with /."""

Json = dict[str, Any]
FileIdentity = tuple[int, int, int, int]

_COMMAND = re.compile(r"/([a-z?]+)(?:\s+(.*))?", re.DOTALL | re.IGNORECASE)


def chat(
    options: ModelOptions,
    drafts: Drafts,
    on_disk: PromptsOnDisk,
    vision: Vision,
    sampling: Sampling,
    source: Annotated[
        str, Argument(metavar="[MODEL]", help="A GGUF file, a checkpoint folder or a hub id.")
    ] = DEFAULT_MODEL,
    system: System = None,
    chat_template: ChatTemplate = None,
    reasoning_format: ReasoningFormat = "auto",
) -> None:
    """Talk with a model. From a pipe, each line is one message."""
    failed = False
    model = options.load(source, chat_template, vision.tower)
    for_llm = options.context | on_disk.keywords
    with gg.LLM(model, draft=drafts.draft, image_max_tokens=vision.image_max_tokens, **for_llm) as llm:
        keywords = sampling.keywords | {"separate_reasoning": reasoning_format != "none"}
        conversation = Conversation(llm, keywords, system or "")
        note_start(llm, " /help lists the commands.")
        for line in _lines():
            try:
                if not conversation.handle(line):
                    break
            except KeyboardInterrupt:
                if not sys.stdin.isatty():
                    raise
                note("[stopped]")
            except BrokenPipeError:
                raise
            except EXPECTED as error:
                report(error)
                failed = True
    if failed and not sys.stdin.isatty():
        raise Exit(1)


class Conversation:
    """The turns so far. Each answer is asked with all of them, and the LLM evaluates only what it has not seen."""

    def __init__(self, llm: gg.LLM, sampling: dict[str, Any], system: str) -> None:
        self.llm = llm
        self.sampling = sampling
        self.set_system(system)
        self.turns: list[Json] = []  # the user's and the assistant's, in pairs
        self.pictures: list[Json] = []  # the parts that go with the next message
        self._own_files: set[FileIdentity] = set()  # those that this conversation came from or was saved to

    def handle(self, line: str) -> bool:
        """Answers a message or carries out a command. False means that the user is leaving."""
        command = _COMMAND.fullmatch(line.strip())
        if not command:
            if line.strip():
                self.answer(line[1:] if line.startswith("//") else line)
            return True
        match command[1].lower(), command[2] or "":
            case "exit" | "quit" | "bye", _:
                return False
            case "help" | "?", _:
                note(HELP)
            case "clear", _:
                self.turns = []
                self.pictures = []
                self._own_files.clear()  # they hold the old conversation
                note("[cleared]")
            case "system", "":
                note(self.system or "[no system prompt is set]")
            case "system", text:
                self.set_system(text)
                note("[system prompt set]")
            case "image", name:
                self.add_picture(name)
            case "save", name:
                self.save(_path(name))
            case "load", name:
                self.load(_path(name))
            case name, _:
                raise ValueError(f"there is no command /{name}; /help lists them")
        return True

    def set_system(self, text: str) -> None:
        """Raises at once if the template is missing or broken, or takes no system prompt."""
        self.llm.tokenizer.encode_chat(_with_system(text, [{"role": "user", "content": "Hello"}]))
        self.system = text

    def add_picture(self, name: str) -> None:
        """Raises at once if the file is no picture, or the model cannot see."""
        path = _picture_path(name)
        picture = read_picture(path)
        self.llm.encode([{"role": "user", "content": [*self.pictures, picture]}])
        self.pictures.append(picture)
        note(f"[{path} goes with your next message]")

    def answer(self, text: str) -> None:
        """Streams the answer. After Ctrl-C, what was said so far is kept."""
        content = [*self.pictures, {"type": "text", "text": text}] if self.pictures else text
        all_turns = [*self.turns, {"role": "user", "content": content}]
        turns = self._fitted(all_turns)
        stream = self.llm.stream(_with_system(self.system, turns), **self.sampling)
        has_pictures = any(isinstance(turn["content"], list) for turn in turns)
        n_dropped = (len(all_turns) - len(turns)) // 2
        if n_dropped:
            what = f"{n_dropped} turns" if n_dropped > 1 else "turn"
            note(f"[the context is full: dropped the oldest {what}]")
        pieces: list[str] = []
        try:
            for piece in texts_of(stream, shows_progress=has_pictures):
                pieces.append(piece)
                show(piece)
        finally:
            stream.close()
            has_ended = stream.completion and stream.completion.finish_reason != "cancelled"
            if pieces or has_ended:
                said = "".join(pieces) or " "  # there may be only a thought, and some templates refuse an empty turn
                self.turns = [*turns, {"role": "assistant", "content": said}]
                self.pictures = []
            show("\n")
        assert stream.completion
        note_ending(self.llm, stream.completion)

    def save(self, path: Path) -> None:
        """Writes the turns to one file, with the cells that the next turn will reuse and no others."""
        is_own = path.exists() and _identity(path) in self._own_files
        if path.is_file() and not is_own:
            raise ValueError(_why_not_replaced(path))
        saved = {"chat": NOTE_VERSION, "system": self.system, "turns": self.turns, "pictures": self.pictures}
        text = json.dumps(saved)
        if len(text) * 3 // 4 > MAX_SAVED_BYTES:
            raise ValueError(
                f"/save keeps {MAX_SAVED_BYTES >> 20} MiB of pictures, and this chat has more; use smaller ones"
            )
        next_turns = [*self.turns, {"role": "user", "content": " "}]
        prompt = encode(
            self.llm.model,
            sys.maxsize,  # the last answer may have filled the context
            _with_system(self.system, next_turns),
            {},
            can_grow=False,
            image_max_tokens=self.llm.image_max_tokens,
        )
        self.llm.context.save(path, note=text, prefix_of=prompt, replace=is_own)
        self._own_files.add(_identity(path))
        note(f"[saved to {path}]")

    def load(self, path: Path) -> None:
        """Goes on from a file that `save` wrote."""
        text = self.llm.context.restore(path)
        saved = {"pictures": []} | json.loads(text) if text.startswith('{"chat"') else None
        match saved:
            case {"chat": 1 | 2, "system": str(system), "turns": list(turns), "pictures": list(pictures)} if _is_parts(
                pictures
            ) and all(map(_is_turn, turns)):
                self.system = system
                self.turns = turns
                self.pictures = pictures
                self._own_files = {_identity(path)}
                note(f"[loaded {len(turns)} messages]")
            case _:
                self.llm.context.cache.clear()
                raise ValueError(f"{path} holds a cache, but no conversation from this version's /save")

    def _fitted(self, turns: list[Json]) -> list[Json]:
        """The latest turns that leave room for an answer."""

        def length() -> int:
            return len(counted_ids(self.llm.model, _with_system(self.system, turns), {}, self.llm.image_max_tokens))

        limit = self.llm.max_length
        room = min(self.sampling["max_tokens"] or limit, limit // 4)
        if length() + room > limit:
            # What is kept must be evaluated again, so make room for more than one turn.
            while len(turns) > 1 and length() > limit // 2:
                turns = turns[2:]
        return turns


def _with_system(system: str, turns: list[Json]) -> list[Json]:
    return [{"role": "system", "content": system}, *turns] if system else turns


def _path(name: str) -> Path:
    if not name:
        raise ValueError("give a file name, as in /save chat.state")
    return Path(name.strip("'\"")).expanduser()


def _picture_path(name: str) -> str:
    """A file that is dragged to a terminal comes in quotes, or with a backslash before each space."""
    if not name:
        raise ValueError("give a file name, as in /image photo.jpg")
    unquoted = name.strip("'\"")
    unescaped = re.sub(r"\\(\W)", r"\1", unquoted)
    return unescaped if os.path.exists(os.path.expanduser(unescaped)) else unquoted


def _is_turn(turn: Any) -> bool:
    return isinstance(turn, dict) and (isinstance(turn.get("content"), str) or _is_parts(turn.get("content")))


def _is_parts(parts: Any) -> bool:
    """A saved chat may come from someone else, so it holds its pictures and can name no file."""
    kinds = ("text", "image_url")
    return isinstance(parts, list) and all(isinstance(part, dict) and part.get("type") in kinds for part in parts)


def _identity(path: Path) -> FileIdentity:
    """The same under any name of the file, and different once someone else has written to it or replaced it."""
    status = path.stat()
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


def _why_not_replaced(path: Path) -> str:
    if _is_saved_state(path):
        return f"{path} holds another conversation; /load it, or save under another name"
    return f"{path} exists and is not a saved conversation; choose another name"


def _is_saved_state(path: Path) -> bool:
    from safetensors import SafetensorError, safe_open

    from pyggml.kv.state import FORMAT

    try:
        with safe_open(path, "numpy") as file:
            return (file.metadata() or {}).get("format") == FORMAT
    except SafetensorError:
        return False


def _lines() -> Iterator[str]:
    return _typed_lines() if sys.stdin.isatty() else _piped_lines()


def _piped_lines() -> Iterator[str]:
    with open(sys.stdin.fileno(), encoding="utf-8-sig", closefd=False) as pipe:
        try:
            for line in pipe:
                yield line.rstrip("\n")
        except UnicodeDecodeError:
            raise ValueError("the input is not UTF-8 text; save it as UTF-8") from None


def _typed_lines() -> Iterator[str]:
    """With line editing and history."""
    from prompt_toolkit import PromptSession
    from prompt_toolkit.key_binding import KeyBindings
    from prompt_toolkit.output import create_output

    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.newline())
    session: PromptSession[str] = PromptSession("> ", key_bindings=keys, output=create_output(sys.stderr))
    while True:
        try:
            note("")
            line = session.prompt()
        except KeyboardInterrupt:
            note("[Ctrl-D or /exit leaves]")
        except EOFError:
            return
        else:
            yield line
