"""Converting one message, in any common format, to the format that chat templates expect."""

import json
from typing import Any

Message = dict[str, Any]
"""It has a "role" and a "content". `"weight": 0` excludes an answer from the loss."""

REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_ROLES = {name: name for name in ("system", "user", "assistant", "tool")}
_ROLES |= {"human": "user", "gpt": "assistant", "function_call": "assistant"}  # ShareGPT's
_ROLES |= {"observation": "tool", "function": "tool", "developer": "system"}
# Fields that say whether to train on something, each with the value that means yes.
TRAIN_FLAGS = dict.fromkeys(("weight", "label", "kto_tag", "train", "training", "loss"), True)
TRAIN_FLAGS |= {"masked": False, "mask": False, "loss_mask": True}
# Fields that would change what is learned, in a way that we do not support.
_UNSUPPORTED_FIELDS = (
    *("image", "images", "audio", "audios", "video", "videos"),
    *("train_detail", "loss_scale", "loss_weight", "sample_weight", "weights", "labels"),
)


class RecordError(ValueError):
    """A record that cannot be trained on. The message says what is wrong, and how to fix it."""


def is_blank(value: Any) -> bool:
    return value is None or value == [] or (isinstance(value, str) and not value.strip())


def as_text(value: Any) -> str:
    if value is not None and not isinstance(value, str):
        raise RecordError(f"it has {value!r:.40} where a string should be")
    # JSON can encode half of a surrogate pair, which UTF-8 cannot. It becomes "?".
    return (value or "").replace("\r\n", "\n").encode(errors="replace").decode()


def as_json(value: Any, what: str) -> Any:
    """Parse `value` if it is a string. Datasets often store a list or an object as JSON text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError:
        raise RecordError(f"{what} is not valid JSON: {value!r:.60}. Fix or remove it") from None


def is_trained_on(fields: dict[str, Any]) -> bool:
    """Return whether the flags of a message or a record allow training on it."""
    for name in _UNSUPPORTED_FIELDS:
        if not is_blank(fields.get(name)):
            raise RecordError(f'it has "{name}", which the trainer cannot use. Remove that field')
    flags = []
    for name, train_value in TRAIN_FLAGS.items():
        if not is_blank(value := fields.get(name)):
            word = str(value).strip().lower().removesuffix(".0")
            if word not in ("true", "false", "1", "0"):
                raise RecordError(
                    f'its "{name}" is {value!r:.40}, and only true, false, 1 and 0 are supported. '
                    "Use one of those, or rename the field"
                )
            flags.append((word in ("true", "1")) == train_value)
    return all(flags)


def _content(content: Any) -> str:
    if not isinstance(content, list):
        return as_text(content)
    texts = []
    for part in content:  # a list of parts, as in OpenAI's API
        is_text = isinstance(part, dict) and part.get("type") == "text"
        names = [name for name in ("text", "value", "content") if is_text and name in part]
        if not names:
            raise RecordError(
                'a message has a part that is not {"type": "text", "text": …}. Remove it'
            )
        texts.append(as_text(next((part[n] for n in names if part[n] is not None), None)))
    return "".join(texts)


def _tool_calls(calls: Any) -> list[dict[str, Any]]:
    calls, found = as_json(calls, "a tool call"), []
    for call in calls if isinstance(calls, list) else [calls]:
        function = call.get("function", call) if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise RecordError('a tool call has no "name". Give it one')
        arguments = function.get("arguments") or function.get("parameters") or {}
        function = {"name": function["name"], "arguments": as_json(arguments, "an argument list")}
        call_id = {"id": call["id"]} if call.get("id") else {}
        found.append({**call_id, "type": "function", "function": function})
    return found


def read_message(given: dict[str, Any]) -> Message:
    """Normalize a message. Unknown fields are kept, because the template may use them."""
    role_key, content_key = ("from", "value") if "from" in given else ("role", "content")
    speaker = str(given.get(role_key)).strip().lower()
    if speaker not in _ROLES:
        raise RecordError(
            f"a message has the {role_key} {given.get(role_key)!r:.40}. The roles are system, "
            "user, assistant and tool"
        )
    calls = given.get("tool_calls") or given.get("function_call")
    if content_key not in given and not calls:
        raise RecordError(f'a message has no "{content_key}". Put its text there')
    content = given.get(content_key)
    if speaker == "function_call":
        calls, content = content, ""
    elif _ROLES[speaker] == "tool" and isinstance(content, dict):
        content = json.dumps(content, ensure_ascii=False)
    consumed = (role_key, content_key, "tool_calls", "function_call", *TRAIN_FLAGS)
    message = {k: value for k, value in given.items() if k not in consumed and not is_blank(value)}
    message |= {"role": _ROLES[speaker], "content": _content(content)}
    message |= {name: as_text(message[name]) for name in REASONING_FIELDS if name in message}
    if calls:
        message["tool_calls"] = _tool_calls(calls)
    if not is_trained_on(given):
        message["weight"] = 0
    return message


def is_in_loss(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight") != 0
