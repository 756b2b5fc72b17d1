"""Extracting texts and conversations from JSON records, in the common dataset formats."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import cycle
from typing import Any, NamedTuple

from shardlab.data.messages import (
    TRAIN_FLAGS,
    Message,
    RecordError,
    as_json,
    as_text,
    is_blank,
    is_in_loss,
    is_trained_on,
    read_message,
)

_TEXT_FIELDS = ("text", "content", "context")
_MESSAGES_FIELDS = ("messages", "conversations")
_QUESTION_FIELDS = ("instruction", "prompt")
_NESTING_FIELDS = ("paragraphs", "data")  # SQuAD's
_LAYOUTS = '"text", "messages", "prompt" and "completion", or "instruction" and "output"'


class Conversation(NamedTuple):
    messages: list[Message]
    options: dict[str, Any]  # for the chat template, such as "tools"


class Example(NamedTuple):
    fields: tuple[str, ...]  # the record's fields that were used
    content: str | Conversation


@dataclass
class RecordStats:
    """How many of a file's records were used or skipped, to report to the user."""

    used: Counter[tuple[str, ...]] = field(default_factory=Counter)  # by their fields
    skipped: Counter[str] = field(default_factory=Counter)  # by the reason
    ignored: dict[str, None] = field(default_factory=dict)  # fields that were not used, in order

    @property
    def seen(self) -> int:
        return self.used.total() + self.skipped.total()

    def __str__(self) -> str:
        fields = dict.fromkeys(name for names in self.used for name in names)
        used = f"used {self.used.total():,} of {self.seen:,} records"
        parts = [f"{used}, from {_format_names(fields)}" if fields else used]
        if self.ignored:
            parts.append(f"ignored {_format_names(self.ignored)}")
        parts += [f"skipped {count:,} {reason}" for reason, count in self.skipped.items()]
        return "; ".join(parts)


def _format_names(names: dict[str, None]) -> str:
    shown = ", ".join(f"{name!r:.40}" for name in list(names)[:12])
    return f"{shown}, …" if len(names) > 12 else shown


def records_in(value: Any, stats: RecordStats) -> Iterator[Example]:
    """Yield the examples in a JSON value. Count skipped records and ignored fields in `stats`."""
    if isinstance(value, list) and value and isinstance(value[0], dict) and "role" in value[0]:
        value = {"messages": value}
    if isinstance(value, list):
        for item in value:
            yield from records_in(item, stats)
    elif isinstance(value, dict):
        yield from _records_of_object(value, stats)
    else:
        yield from _text((), value, stats)


def _records_of_object(value: dict[str, Any], stats: RecordStats) -> Iterator[Example]:
    fields = {name.strip().lower(): item for name, item in value.items()}
    if found := _conversation(fields):
        used, conversation = found
        _note_ignored_fields(fields, (*used, *TRAIN_FLAGS), stats)
        if not is_trained_on(fields):
            stats.skipped["marked as not to be trained on"] += 1
        elif missing := _missing_part(conversation.messages):
            stats.skipped[f"with no {missing}"] += 1
        else:
            yield Example(used, conversation)
        return
    known = [name for name in (*_TEXT_FIELDS, *_NESTING_FIELDS) if name in fields]
    if not known and [type(item) for item in fields.values()] == [str]:
        known = list(fields)
    if not known:
        keys = ", ".join(map(repr, list(value)[:8])) or "none"
        raise RecordError(f"its keys are {keys}. Use {_LAYOUTS}")
    name = next((name for name in known if not is_blank(fields[name])), known[0])
    # A document's "label" is usually its class, and says nothing about training.
    flags = {key: fields.get(key) for key in ("weight", "train", "loss_mask", "sample_weight")}
    _note_ignored_fields(fields, (name, *flags), stats)
    if not is_trained_on(flags):
        stats.skipped["marked as not to be trained on"] += 1
    elif isinstance(fields[name], (list, dict)):
        for record in records_in(fields[name], stats):
            yield record._replace(fields=record.fields or (name,))
    else:
        yield from _text((name,), fields[name], stats)


def _missing_part(turns: list[Message]) -> str | None:
    """Return "answer" or "question" if the conversation lacks one, and otherwise None."""
    filled = [turn for turn in turns if turn["content"].strip() or "tool_calls" in turn]
    if not any(map(is_in_loss, filled)):
        return "answer"
    speakers, with_text = ({turn["role"] for turn in some} for some in (turns, filled))
    return "question" if "user" in speakers - with_text else None


def _text(fields: tuple[str, ...], value: Any, stats: RecordStats) -> Iterator[Example]:
    if is_blank(value):
        stats.skipped["with no text"] += 1
    else:
        yield Example(fields, as_text(value))


def _note_ignored_fields(fields: dict[str, Any], used: tuple[str, ...], stats: RecordStats) -> None:
    for name, value in fields.items():
        if name not in used and not is_blank(value) and len(stats.ignored) < 100:
            stats.ignored[name] = None


def _first_of(fields: dict[str, Any], *names: str) -> str | None:
    """Return the first of `names` that is not blank, or else the first that is present."""
    present = [name for name in names if name in fields]
    filled = [name for name in present if not is_blank(fields[name])]
    return next(iter(filled + present), None)


def _conversation(fields: dict[str, Any]) -> tuple[tuple[str, ...], Conversation] | None:
    """Return the fields that were used and the conversation, or None if the record is not one."""
    is_pair = not (is_blank(fields.get("chosen")) and is_blank(fields.get("rejected")))
    if not (found := (_preference_pair if is_pair else _dialogue)(fields)):
        return None
    used, turns = found
    history: Any = fields.get("history")
    if not is_blank(history):
        is_pairs = isinstance(history, list) and all(isinstance(p, list) for p in history)
        if is_pairs and {*map(len, history)} == {2}:  # Alpaca's [question, answer]
            roles = cycle(["user", "assistant"])
            history = [{"role": next(roles), "content": text} for pair in history for text in pair]
        earlier = [turn | {"weight": 0} if is_pair else turn for turn in _turns(history, None)]
        used, turns = ["history", *used], earlier + turns
    system = _first_of(fields, "system", "system_prompt")
    if system and not is_blank(fields[system]) and all(turn["role"] != "system" for turn in turns):
        used, turns = [system, *used], _turns(fields[system], "system") + turns
    options: dict[str, Any] = {}
    for name in "chat_template_kwargs", "tools", "functions":
        if not is_blank(fields.get(name)):
            used.append(name)
            options |= _options(name, as_json(fields[name], f'"{name}"'))
    return tuple(used), Conversation(turns, options)


def _options(name: str, value: Any) -> dict[str, Any]:
    if name == "chat_template_kwargs" and isinstance(value, dict):
        return value
    if not isinstance(value, list) or not all(isinstance(tool, dict) for tool in value):
        raise RecordError(
            f'its "{name}" is not in the form that chat templates take. Fix or remove it'
        )
    tools = [
        tool if "function" in tool else {"type": "function", "function": tool} for tool in value
    ]
    return {"tools": tools} if tools else {}


def _question(fields: dict[str, Any], name: str) -> tuple[list[str], list[Message]]:
    """Return the fields that were used and the question, followed by any "input" or "context"."""
    if (extra := _first_of(fields, "input", "context")) and not is_blank(fields[extra]):
        text = f"{as_text(fields[name])}\n\n{as_text(fields[extra])}"
        return [name, extra], _turns(text, "user")
    return [name], _turns(fields[name], "user")


def _dialogue(fields: dict[str, Any]) -> tuple[list[str], list[Message]] | None:
    messages_key = _first_of(fields, *_MESSAGES_FIELDS)
    question = _first_of(fields, *_QUESTION_FIELDS)
    answer = _first_of(fields, "completion", "output", "response")
    if messages_key and not is_blank(fields[messages_key]):
        return [messages_key], _turns(fields[messages_key], None)
    if question and answer and not (is_blank(fields[question]) and fields.get("text")):
        used, turns = _question(fields, question)
        if isinstance(fields[question], list):  # only the completion is the answer to learn
            turns = [turn | {"weight": 0} for turn in turns]
        return [*used, answer], turns + _turns(fields[answer], "assistant")
    if "instruction" in fields and not fields.get("text"):
        raise RecordError('it has an "instruction" and no answer. Put that under "output"')
    has_text = any(name in fields for name in _TEXT_FIELDS)
    return ([messages_key], []) if messages_key and not has_text else None


def _preference_pair(fields: dict[str, Any]) -> tuple[list[str], list[Message]]:
    """Read a preference pair. Only the chosen answer is in the loss."""
    chosen = fields.get("chosen")
    if is_blank(chosen):
        raise RecordError('it has a "rejected" answer and no "chosen" one. Add that, or remove it')
    turns = _turns([chosen] if isinstance(chosen, dict) else chosen, "assistant")
    used: list[str] = []
    if user_turns := [at for at, turn in enumerate(turns) if turn["role"] == "user"]:
        before, turns = turns[: user_turns[-1] + 1], turns[user_turns[-1] + 1 :]
    elif name := _first_of(fields, *_MESSAGES_FIELDS, *_QUESTION_FIELDS, "question"):
        used, before = _question(fields, name)
    else:
        raise RecordError('it has a "chosen" answer and no question. Put that under "prompt"')
    return [*used, "chosen"], [turn | {"weight": 0} for turn in before] + turns


def _turns(value: Any, speaker: str | None) -> list[Message]:
    """Read a list of messages, or one string as a message from `speaker`."""
    if speaker and not isinstance(value, list):
        return [{"role": speaker, "content": as_text(value)}]
    if not isinstance(value, list) or not all(isinstance(message, dict) for message in value):
        raise RecordError('its messages must be a list of {"role": …, "content": …}')
    return [read_message(message) for message in value]
