"""Python's types as schemas and tools, and the values that come back."""

import asyncio
import copy
import dataclasses
import datetime
import enum
import functools
import json
import pickle
from typing import Generic, NamedTuple, TypeVar

import pydantic
import pytest
from typing_extensions import TypedDict

import pyggml as gg
from pyggml.text import ToolCall
from pyggml.text.tools.definitions import read_tools
from pyggml.text.tools.typed import schema_of
from tests.text.chats import ASKED, TEMPLATES, TOOLS, saying, tagged_checkpoint

T = TypeVar("T")


class Unit(enum.StrEnum):
    CELSIUS = "c"
    KELVIN = "k"


@dataclasses.dataclass
class Place:
    city: str
    floor: int = 0


class Trip(pydantic.BaseModel):
    stops: list[Place]
    unit: Unit = pydantic.Field(description="Of the weather.")
    then: "Trip | None" = None


class Row(TypedDict):
    unit: Unit


TRIP = {"stops": [{"city": "Oslo"}], "unit": "k", "then": {"stops": [], "unit": "c"}}
TYPED_TRIP = Trip(stops=[Place("Oslo")], unit=Unit.KELVIN, then=Trip(stops=[], unit=Unit.CELSIUS))


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    with gg.LLM(tagged_checkpoint(tmp_path_factory.mktemp("tagged")), n_threads=1) as llm:
        llm.tokenizer.chat_template = TEMPLATES["json in tags"]

        def chat(said, **options):
            return llm.chat(ASKED, logits_processors=[saying(llm.tokenizer, said)], **{"max_tokens": 300} | options)

        chat.llm = llm
        yield chat


def call_of(tool, /, **arguments):
    (read,) = read_tools([tool]).values()
    return read.call("abcdefghi", arguments)


@pytest.mark.parametrize(
    ("kind", "said", "expected"),
    [
        (Trip, TRIP, TYPED_TRIP),
        (Place, {"city": "Oslo", "floor": 2}, Place("Oslo", 2)),
        (Row, {"unit": "c"}, {"unit": Unit.CELSIUS}),
        (list[Place], [{"city": "Oslo"}], [Place("Oslo")]),
        (Unit, "k", Unit.KELVIN),
        ({"type": "object"}, {"a": 1}, {"a": 1}),
    ],
)
def test_an_answer_is_parsed_into_its_type(chat, kind, said, expected):
    done = chat(json.dumps(said), json_schema=kind)
    assert repr(done.parsed) == repr(pickle.loads(pickle.dumps(done)).parsed) == repr(expected)
    assert json.loads(json.dumps(dataclasses.asdict(done)))["text"] == json.dumps(said)


def test_random_weights_are_held_to_the_type(chat):
    assert chat.llm.chat(ASKED, json_schema=Row, seed=1, max_tokens=100).parsed["unit"] in list(Unit)


def test_what_has_no_whole_answer_says_so(chat):
    assert chat("{}").parsed is None
    for kind, said in ((Trip, json.dumps(TRIP)), (int, "123456789123456789")):
        with pytest.raises(ValueError, match="cut off by max_tokens"):
            _ = chat(said, json_schema=kind, max_tokens=4).parsed
    with pytest.raises(TypeError, match="cannot be described in JSON"):
        chat("{}", json_schema=gg.LLM)


def test_a_model_s_call_runs_with_typed_arguments_and_stays_plain_data(chat):
    def plan(trip: Trip, units: list[Unit], at: Place | None = None):
        return trip, units, at

    arguments = {"trip": TRIP, "units": ["c"], "at": {"city": "Rome"}}
    (call,) = chat(f"<use>{json.dumps({'name': 'plan', 'input': arguments})}</use>", tools=[plan]).tool_calls
    for same in (call, copy.copy(call), copy.deepcopy(call)):
        assert repr(same.run()) == repr((TYPED_TRIP, [Unit.CELSIUS], Place("Rome")))
    plain = ToolCall(call.id, "plan", arguments)
    assert call == plain == pickle.loads(pickle.dumps(call))
    assert vars(call) == dataclasses.asdict(call) == {"id": call.id, "name": "plan", "arguments": arguments}


def test_parameters_of_every_kind_get_their_values():
    log = []

    def tool(day: datetime.date, /, log: list = log, *, n: int = pydantic.Field(3), schema=None, **more):
        log.append((day, n, schema, more))

    call_of(tool, day="2024-02-29", other=1).run()
    call_of(functools.partial(tool, n=5), day="2024-03-01", schema=[1]).run()
    assert log == [(datetime.date(2024, 2, 29), 3, None, {"other": 1}), (datetime.date(2024, 3, 1), 5, [1], {})]


def test_an_async_function_is_awaited_and_a_class_gives_its_instance():
    async def convert(unit: Unit):
        return unit

    assert asyncio.run(call_of(convert, unit="k").run()) is Unit.KELVIN
    assert call_of(Trip, **TRIP).run() == TYPED_TRIP
    assert call_of(Place, city="Oslo").run() == Place("Oslo")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({}, "unit: Field required"), ({"unit": "f"}, "unit: Input should be 'c' or 'k'"), ({"unt": "c"}, "no parameter")],
)
def test_bad_arguments_are_named_and_the_tool_is_not_run(arguments, message):
    def convert(unit: Unit):
        pytest.fail("it ran")

    with pytest.raises(gg.ToolCallError, match=message):
        call_of(convert, **arguments).run()


def test_a_tool_that_is_only_a_schema_cannot_be_run():
    with pytest.raises(TypeError, match="given as a schema"):
        call_of(TOOLS[0]).run()


def test_a_typed_result_is_shown_as_json(chat):
    def shown(result):
        made = {"role": "assistant", "content": "", "tool_calls": [call_of(Place).as_openai]}
        messages = [*ASKED, made, {"role": "tool", "tool_call_id": "abcdefghi", "content": result}]
        return list(chat.llm.encode(messages, tools=[Place]).ids)

    assert shown(TYPED_TRIP) == shown(TYPED_TRIP.model_dump(mode="json"))


class Documented(pydantic.BaseModel):
    """Written for this class."""

    x: int = 0


class Heir(Documented):
    pass


class Box(pydantic.BaseModel, Generic[T]):
    item: T


@pydantic.dataclasses.dataclass
class Checked:
    x: int


class Point(NamedTuple):
    x: int


class Plain:
    def __init__(self, x: int): ...


class Level(enum.IntEnum):
    LOW = 1


@pytest.mark.parametrize("kind", [Trip, Place, Row, Heir, Box, Checked, Point, Plain, Level, enum.Enum("Made", "a b")])
def test_no_inherited_or_generated_docstring_is_shown(kind):
    def tool(value: kind, again: list[kind]): ...

    shown = [] if issubclass(kind, enum.Enum) else [read_tools([kind])[kind.__name__].spec]
    if kind is not Plain:
        shown += [read_tools([tool])["tool"].spec, schema_of(kind)]
    text = json.dumps(shown).replace('"description": ""', "").replace('"description": "Of the weather."', "")
    assert "description" not in text


def test_what_the_author_wrote_is_shown_once():
    assert json.dumps(read_tools([Documented])["Documented"].spec).count("Written for this class.") == 1
    assert schema_of(list[Documented])["$defs"]["Documented"]["description"] == "Written for this class."
    assert read_tools([Trip])["Trip"].parameters["properties"]["unit"]["description"] == "Of the weather."


def test_a_model_can_neither_see_nor_replace_what_a_partial_has_bound():
    def read_mail(folder: str, user: str, **options):
        return folder, user, options

    tool = read_tools([functools.partial(read_mail, user="ann", key="secret")])["read_mail"]
    assert list(tool.spec["function"]["parameters"]["properties"]) == ["folder"]
    assert tool.call("id", {"folder": "in", "n": 1}).run() == ("in", "ann", {"key": "secret", "n": 1})
    for bound in ("user", "key"):
        with pytest.raises(gg.ToolCallError, match=f"has no parameter '{bound}'"):
            tool.call("id", {"folder": "in", bound: "bob"}).run()
