"""Reads a list of turns as OpenAI, Anthropic, Gemini, Mistral, ShareGPT and Axolotl write them."""

from collections.abc import Mapping
from typing import Any

from stagewise.data.chats.columns import Columns
from stagewise.data.chats.conversation import (
    ASSISTANT,
    REASONING,
    SYSTEM,
    TOOL,
    TRAINED,
    USER,
    Message,
    split_reasoning,
)
from stagewise.data.chats.values import is_empty, objects_in, parsed, present, short, text_of
from stagewise.errors import StagewiseError

_CALLERS = ("function_call", "tool_call")  # turns whose text is a call
_ROLES = {
    **{role: role for role in (SYSTEM, "developer", USER, ASSISTANT, TOOL)},
    **dict.fromkeys(("human", "prompter"), USER),
    **dict.fromkeys(("gpt", "chatgpt", "ai", "bot", "chatbot", "model", *_CALLERS), ASSISTANT),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response", "ipython"), TOOL),
}
_TRAINS = ("weight", "label", "train", "training", "loss", "loss_mask")
_FLAGS = {"0": False, "false": False, "1": True, "true": True}  # as text, which a table may make of them
_OF_APIS = ("annotations", "cache_control", "citations", "status", "prefix")  # they say nothing of what a turn holds
_TEXTS = ("text", "input_text", "output_text", "reasoning_text", "summary_text", "refusal")  # types of blocks
_TEXT_KEYS = ("text", "refusal", "content", "value")


def read_messages(turns: Any, key: str, columns: Columns) -> list[Message]:
    messages: list[Message] = []
    for number, given in enumerate(objects_in(turns, f"`{key}`"), 1):
        turn, name = columns.of_message(given), f"turn {number} of `{key}`"
        speaker = _take(turn, "role", "from")
        if (role := _ROLES.get(spelled := str(speaker).strip().lower())) is None:
            raise StagewiseError(
                f"{name} has the role {short(speaker)}. Use system, user, assistant or tool. If the role has another "
                "key, name it, as 'data.columns={role: speaker, content: text}'."
            )
        *results, message = _read_turn(turn, role, spelled in _CALLERS, name, columns)
        before = messages[-1] if messages else {}
        goes_on = before.get("role") == ASSISTANT and before.get(TRAINED) == message.get(TRAINED)
        if spelled in _CALLERS and goes_on and not (message["content"] or REASONING in message):
            # ShareGPT gives a turn's text and each of its calls apart.
            before["tool_calls"] = [*before.get("tool_calls", ()), *message.get("tool_calls", ())]
        else:
            messages += [*results, message] if message["content"] or not results else results
    return messages


def text_turn(role: str, content: Any, columns: Columns, reasoning: str = "") -> Message:
    """Return a turn with this content. Reasoning is left out, in either place, if `columns` ignores it."""
    if role == ASSISTANT and REASONING in columns.ignored:
        inline, rest = split_reasoning(content)
        reasoning, content = "", content if inline is None else rest.lstrip()
    return present({"role": role, "content": content, REASONING: reasoning.strip("\n") or None})


def _read_turn(turn: dict[str, Any], role: str, is_call: bool, name: str, columns: Columns) -> list[Message]:
    """Return the tools' results that the turn holds, and then the turn itself."""
    calls = [call for key in ("tool_calls", "function_call") for call in objects_in(turn.pop(key, None), f"`{key}`")]
    reasoning = _take(turn, REASONING, "reasoning", "thinking")
    content = _take(turn, "content", "value", "parts", "refusal")
    if content is None and not (calls or reasoning):
        columns.refuse_unread(turn, name, "content")
        raise StagewiseError(f"the content of {name} must be text, but is missing.")
    blocks = _Blocks(name)
    if is_call and not calls:
        inline, content = split_reasoning(content) if isinstance(content, str) else (None, content)
        blocks.reasoning += [inline] if inline else []
        calls, content = objects_in(content, f"the call in {name}"), ""
    elif not (role == TOOL and _is_data(content)):
        content = blocks.read(content)
    reasoning = "".join([text_of(reasoning or "", f"the reasoning of {name}"), *blocks.reasoning])
    calls = [_call(call, name) for call in (*blocks.calls, *calls)]
    if role != ASSISTANT and (calls or reasoning):
        raise StagewiseError(f"{name} has reasoning or tool calls, but is not the assistant's. Mend its role.")
    message = text_turn(role, content, columns, reasoning) | {"tool_calls": calls or None}
    message[TRAINED] = _is_trained(turn, role, name)
    for key, value in list(turn.items()):
        if not is_empty(value) and (key in ("name", "tool_call_id") or columns.template_shows(role, key, value)):
            message[key] = turn.pop(key)
    columns.refuse_unread({key: value for key, value in turn.items() if key not in _OF_APIS}, name, "content")
    return [*blocks.results, present(message)]


def _take(turn: dict[str, Any], *keys: str) -> Any:
    """Take out the first of the keys that has a value, and its copies. Another value stays, to be refused."""
    values = [turn[key] for key in keys if key in turn]
    found = next((value for value in values if not is_empty(value)), values[0] if values else None)
    for key in keys:
        if key in turn and (turn[key] == found or is_empty(turn[key])):
            del turn[key]
    return found


def _is_data(content: Any) -> bool:
    """Return whether a tool's result is a value of its own, and not a text or the blocks of one."""
    if isinstance(content, list):
        return not (content and all(map(_is_block, content)))
    return isinstance(content, Mapping | bool)


def _is_block(value: Any) -> bool:
    """Tell a block from a record in a tool's result that happens to have a `type`, and has further fields."""
    if not isinstance(value, Mapping):
        return False
    if (kind := _type_of(value)) in _TEXTS:
        return "type" in value and present(value).keys() <= {"type", *_TEXT_KEYS, *_OF_APIS}
    return kind in ("image", "image_url", "document", "tool_result", "functionResponse", "function_response")


def _type_of(block: Mapping[str, Any]) -> Any:
    """Return a block's type. Gemini's parts have none, and are known by their keys."""
    keys = ("thought", "functionCall", "function_call", "functionResponse", "function_response")
    return block.get("type") or next((key for key in keys if block.get(key)), "text")


def _is_trained(turn: dict[str, Any], role: str, name: str) -> bool | None:
    flags = {key: flag_of(turn.pop(key), f"`{key}` of {name}") for key in _TRAINS if key in turn}
    flags |= {key: not flag_of(turn.pop(key), f"`{key}` of {name}") for key in ("masked",) if key in turn}
    if not all(flags.values()):
        return False
    # Files give every turn a weight of 1 and mean nothing by it, but Axolotl's keys do ask to train a user's turn.
    return True if role != ASSISTANT and flags.keys() & {"train", "training"} else None


def flag_of(value: Any, name: str) -> bool:
    value = _FLAGS.get(value.strip().lower(), value) if isinstance(value, str) else value
    if value not in (0, 1):
        raise StagewiseError(
            f"{name} is {short(value)}, but it may only say whether to train on it. Give 0, 1, false or true, or name "
            "the key in data.ignore_columns."
        )
    return bool(value)


def text_in(content: Any, name: str) -> str:
    """Return a text, which may be given as a list of blocks."""
    blocks = _Blocks(name)
    text = blocks.read(content.get("parts", content) if isinstance(content, Mapping) else content)
    if blocks.reasoning or blocks.calls or blocks.results:
        raise StagewiseError(f"{name} must be text, but is {short(content)}.")
    return text


class _Blocks:
    """Sorts the blocks of a turn's content by their type."""

    def __init__(self, name: str) -> None:
        self._name = name
        self.reasoning: list[str] = []
        self.calls: list[dict[str, Any]] = []
        self.results: list[Message] = []

    def read(self, content: Any) -> str:
        if isinstance(content, list):
            return "".join(map(self.read, content))
        if not isinstance(content, Mapping):
            return text_of("" if content is None else content, f"the content of {self._name}")
        block = present(content)
        kind = _type_of(block)
        if any(not flag_of(block[key], f"`{key}` in {self._name}") for key in _TRAINS if key in block):
            raise StagewiseError(
                f"{self._name} has a part that is not to be trained on. Only whole turns can be left out."
            )
        if kind in _TEXTS:
            return text_of(next((block[key] for key in _TEXT_KEYS if key in block), None), f"a part of {self._name}")
        if kind in ("thinking", "reasoning", "thought"):
            texts = (block.get(key) for key in ("thinking", "reasoning", "text", "content", "summary"))
            self.reasoning.append(text_in(next(filter(None, texts), ""), self._name))
        elif kind in ("tool_use", "tool_call", "functionCall", "function_call"):
            self.calls.append(block.get(kind, block))
        elif kind in ("functionResponse", "function_response"):
            for own in objects_in(block.get(kind, block), f"a tool's result in {self._name}"):
                result = own.get("response")
                result = result if _is_data(result) else text_of(result, f"a tool's `response` in {self._name}")
                self.results.append(present({"role": TOOL, "content": result, "name": own.get("name")}))
        elif kind == "tool_result":
            result = block.get("content")
            result = result if _is_data(result) else text_in(result, f"a tool's result in {self._name}")
            self.results.append(present({"role": TOOL, "content": result, "tool_call_id": block.get("tool_use_id")}))
        elif kind != "redacted_thinking":  # that is encrypted
            raise StagewiseError(f"{self._name} has a part of the type {short(kind)}. Only text can be trained on.")
        return ""


def _call(call: Any, name: str) -> dict[str, Any]:
    """Return a call in OpenAI's form. Arguments that are JSON text stay so, since some templates want that."""
    function = parsed(call.get("function", call), f"a call in {name}") if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise StagewiseError(f"a call in {name} needs a `name` and `arguments`, but is {short(call)}.")
    keys = ("arguments", "parameters", "input", "args")
    arguments: Any = next((function[key] for key in keys if function.get(key) is not None), {})
    if not isinstance(values := parsed(arguments, f"the arguments of a call in {name}") or {}, Mapping):
        raise StagewiseError(f"the arguments of a call in {name} must be an object, but are {short(arguments)}.")
    is_encoded_once = isinstance(arguments, str) and arguments.lstrip().startswith("{")
    function = {"name": function["name"], "arguments": arguments if is_encoded_once else values}
    return present({"id": call.get("id"), "type": "function", "function": function})


def read_tools(tools: Any, key: str) -> list[dict[str, Any]]:
    """Return the tools' schemas in OpenAI's form, in which servers give them to a template."""
    return [
        _tool(tool)
        for given in objects_in(tools, f"`{key}`")
        for tool in objects_in(_take(given, "functionDeclarations", "function_declarations") or [given], f"`{key}`")
    ]


def _tool(tool: dict[str, Any]) -> dict[str, Any]:
    if "function" in tool or tool.get("type", "function") not in ("function", "custom"):
        return tool
    function = {
        "parameters" if key == "input_schema" else key: value
        for key, value in tool.items()
        if key not in ("type", "cache_control")
    }
    return {"type": "function", "function": function}
