"""Tokenizing a conversation with a model's chat template, and computing its loss mask.

Few templates mark the assistant's text, and some silently drop text. We detect both by inserting
markers into the messages, and searching for the markers in the template's output.
"""

import json
import re
from collections import Counter
from collections.abc import Iterator
from functools import partial
from os.path import commonprefix
from typing import Any

import numpy as np
from jinja2 import TemplateError

from shardlab.data.messages import REASONING_FIELDS, Message, is_in_loss
from shardlab.data.records import Conversation
from shardlab.errors import InputError

PLAIN_TEMPLATE = (
    "{% if tools %}Tools:\n{{ tools | tojson }}{{ '\\n\\n' }}{% endif %}"
    "{% for message in messages %}"
    "{{ message.role | capitalize }}:\n{{ message.content }}"
    "{% for call in message.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}"
    "{{ eos_token if message.role == 'assistant' and eos_token else '\n\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ 'Assistant:\n' }}{% endif %}"
)
"""For a model that has no template of its own."""

# Notices for the user: how we preserved some text, or what the template drops on purpose.
SYSTEM_MOVED = "the template drops the system prompt, so it begins the first user message"
REASONING_KEPT = "the template drops the last answer's reasoning, so it was put back"
REASONING_DROPPED = "the template leaves out the reasoning of earlier turns, as it does in use"

# Unicode private-use characters. `_HIDDEN_END` hides "</think>" from a template that looks for it.
_MARKER, _HIDDEN_END = "\ue000answer\ue001", "\ue002"
_END_OF_REASONING = "</think>"
_LEAVES_OUT = "the model's chat template leaves out"


def encode_conversation(
    conversation: Conversation, tokenizer: Any, changes: Counter[str]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the conversation's token IDs and loss mask. `tokenizer` is a transformers tokenizer.

    The loss covers everything that the assistant must write: its answers, and the tokens that end
    its turns. `changes` counts the conversations to which each of the notices above applies.
    """
    render = partial(_render, tokenizer, conversation.options)
    messages = _preserve_text(conversation, render, changes)
    text = render(messages)
    encoded = tokenizer.backend_tokenizer.encode(text, add_special_tokens=False)
    starts, ends = np.array(encoded.offsets, np.int64).reshape(-1, 2).T
    loss_mask = np.zeros(len(starts), bool)
    for turn, message in enumerate(messages):
        if is_in_loss(message):
            span = _tool_call_span if "tool_calls" in message else _answer_span
            first, last = span(messages, turn, text, render)
            # A token's offsets may leave out its spaces, and so be empty.
            loss_mask |= (ends > first) & (np.minimum(starts, ends - 1) < last)
    return np.array(encoded.ids, np.int64), loss_mask


def _render(
    tokenizer: Any,
    options: dict[str, Any],
    messages: list[Message],
    prompt: bool = False,
    **changed: Any,
) -> str:
    fixed = changed | {"tokenize": False, "add_generation_prompt": prompt, "chat_template": None}
    try:
        text = tokenizer.apply_chat_template(messages, **options | fixed)
    except (TemplateError, TypeError, LookupError) as error:
        raise InputError(f"the model's chat template refuses it ({error})") from error
    return text.replace(_HIDDEN_END, _END_OF_REASONING)


def _with_marker(text: str, marker: str) -> str:
    """Insert the marker before any trailing whitespace, which a template may remove."""
    return text.rstrip() + marker + text[len(text.rstrip()) :]


def _appears_in(text: str, rendered: str) -> bool:
    escaped = (json.dumps(text.strip(), ensure_ascii=flag)[1:-1] for flag in (False, True))
    return text.strip() in rendered or any(form in rendered for form in escaped)


def _dropped_parts(messages: list[Message], render: Any) -> set[tuple[int, str]]:
    """Return (message index, kind) for each part that is missing from the template's output."""
    expected: dict[tuple[int, str], list[str]] = {}

    def mark(turn: int, kind: str, text: str) -> str:
        if not text.strip():
            return text
        marked = _with_marker(text, f"\ue000{turn}{kind}\ue001")
        expected.setdefault((turn, kind), []).append(marked.replace(_HIDDEN_END, _END_OF_REASONING))
        return marked

    probe = []
    for turn, message in enumerate(messages):
        fields = [name for name in REASONING_FIELDS if name in message]
        marked: Message = {name: mark(turn, "reasoning", message[name]) for name in fields}
        reasoning, end, answer = "", "", message["content"]
        if message["role"] == "assistant":
            end = _HIDDEN_END if _HIDDEN_END in answer else _END_OF_REASONING
            reasoning, end, answer = answer.rpartition(end)
        if reasoning.replace("<think>", "").strip():
            reasoning = mark(turn, "reasoning", reasoning)
        marked["content"] = reasoning + end + mark(turn, "text", answer)
        if calls := message.get("tool_calls"):
            marked["tool_calls"] = [
                _renamed(call, mark(turn, f"tool call {number}", call["function"]["name"]))
                for number, call in enumerate(calls, 1)
            ]
        probe.append(message | marked)
    rendered = render(probe).replace("<think>", "")
    return {
        part
        for part, texts in expected.items()
        if not any(_appears_in(text.replace("<think>", ""), rendered) for text in texts)
    }


def _renamed(call: dict[str, Any], name: str) -> dict[str, Any]:
    return call | {"function": call["function"] | {"name": name}}


def _with_reasoning_as_text(message: Message) -> Message:
    content = message["content"]
    if field := next((name for name in REASONING_FIELDS if name in message), None):
        content = f"<think>\n{message[field].strip()}\n</think>\n\n{content}"
    rest = {name: value for name, value in message.items() if name not in REASONING_FIELDS}
    return rest | {"content": content.replace(_END_OF_REASONING, _HIDDEN_END)}


def _preserve_text(conversation: Conversation, render: Any, changes: Counter[str]) -> list[Message]:
    """Change the messages so that the template writes all their text, or raise `InputError`."""
    messages = list(conversation.messages)
    dropped = _dropped_parts(messages, render)
    if (0, "text") in dropped and [m["role"] for m in messages[:2]] == ["system", "user"]:
        system, first = messages[:2]
        messages[:2] = [first | {"content": f"{system['content']}\n\n{first['content']}"}]
        changes[SYSTEM_MOVED] += 1
        dropped = _dropped_parts(messages, render)
    last_question = max((i for i, m in enumerate(messages) if m["role"] == "user"), default=-1)
    if needed := [turn for turn, kind in dropped if kind == "reasoning" and turn > last_question]:
        for turn in needed:
            messages[turn] = _with_reasoning_as_text(messages[turn])
        changes[REASONING_KEPT] += 1
        dropped = _dropped_parts(messages, render)
    expected_drops = dropped & {(turn, "reasoning") for turn in range(last_question)}
    changes.update([REASONING_DROPPED] * bool(expected_drops))
    for turn, kind in sorted(dropped - expected_drops):
        number, role = turn + 1 + len(conversation.messages) - len(messages), messages[turn]["role"]
        what = f"the {kind}" if kind in ("text", "reasoning") else kind
        raise InputError(f"{_LEAVES_OUT} {what} of message {number} ({role})")
    if "tools" in conversation.options and render(messages) == render(messages, tools=None):
        raise InputError(f'{_LEAVES_OUT} its "tools"')
    for value in _arguments(messages):
        if not _appears_in(value, render(messages)):
            raise InputError(f"{_LEAVES_OUT} the tool's argument {value!r:.40}")
    return messages


def _arguments(messages: list[Message]) -> Iterator[str]:
    for call in (call for message in messages for call in message.get("tool_calls", ())):
        if isinstance(arguments := call["function"]["arguments"], dict):
            yield from (value for value in arguments.values() if isinstance(value, str))


def _around_marker(rendered: str) -> tuple[str, str]:
    before, found, after = rendered.partition(_MARKER)
    if not found:
        raise InputError(f"{_LEAVES_OUT} an answer of the assistant's")
    return before, after


def _common_suffix_start(ending: str, text: str) -> int:
    """Return the index in `text` of the longest suffix that it shares with `ending`."""
    return len(text) - len(commonprefix([ending[::-1], text[::-1]]))


def _answer_span(messages: list[Message], turn: int, text: str, render: Any) -> tuple[int, int]:
    """Return where in `text` the assistant's message number `turn` begins and ends."""
    marked = [*messages[:turn], {"role": "assistant", "content": _MARKER}]
    before, after = _around_marker(render(marked + messages[turn + 1 :]))
    first, last = len(commonprefix([before, text])), _common_suffix_start(after, text)
    # A template may start the turn with more than its generation prompt, such as Qwen3's <think>.
    if turn and text.startswith(prompt := render(messages[:turn], prompt=True)):
        first = min(first, len(prompt))
    closing = _around_marker(render(marked))[1]
    return first, last + len(commonprefix([closing, text[last:]]))


def _tool_call_span(messages: list[Message], turn: int, text: str, render: Any) -> tuple[int, int]:
    """Like `_answer_span`, for a turn whose tool calls must stay because later messages reply."""

    def end_of(index: int, marked: Message, prompt: bool) -> int:
        """Return where the text after the marker ends, if message `index` is the last one."""
        shortened = [*messages[:index], marked]
        _, after = _around_marker(render(shortened + messages[index + 1 :]))
        offset = _common_suffix_start(after, text)
        closing = _around_marker(render(shortened, prompt=prompt))[1]
        shared = commonprefix([closing, text[offset:]])
        # A prompt may end in <think> where the text has <tool_call>. Ignore their shared "<t".
        return offset + len(shared if shared == closing else re.sub(r"<[^<>]*$", "", shared))

    if turn == 0:
        raise InputError("it begins with a tool call, and has no question")
    previous, (*others, call) = messages[turn - 1], messages[turn]["tool_calls"]
    previous = previous | {"content": _with_marker(previous["content"], _MARKER)}
    calls = [*others, _renamed(call, call["function"]["name"] + _MARKER)]
    current = messages[turn] | {"tool_calls": calls}
    return end_of(turn - 1, previous, prompt=True), end_of(turn, current, prompt=False)
