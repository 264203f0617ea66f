"""The least of four model APIs that a coding agent needs: a streamed tool call, or a last word.

Each `read_*` gives what the user said and the results of the tool calls so far. Each `answer_*`
takes a call's id and its (tool, arguments), or None to end the turn, and gives the stream's events.
"""

import json

DONE = "Done."
#: Each answer takes 100 tokens in, 60 of them cached, and 10 out, 4 of them for reasoning.
TOKENS_IN, TOKENS_OUT = 100, 10


def _text(value):
    return value if isinstance(value, str) else json.dumps(value)


def read_messages(request):
    said, results = [], []
    for message in request["messages"]:
        content = message["content"]
        for block in [{"type": "text", "text": content}] if isinstance(content, str) else content:
            if block["type"] == "tool_result":
                results.append(_text(block["content"]))
            elif block["type"] == "text" and message["role"] == "user":
                said.append(block["text"])
    return said, results


def answer_messages(call_id, call):
    block, delta = {"type": "text", "text": ""}, {"type": "text_delta", "text": DONE}
    if call:
        block = {"type": "tool_use", "id": call_id, "name": call[0], "input": {}}
        delta = {"type": "input_json_delta", "partial_json": json.dumps(call[1])}
    usage = {"input_tokens": 40, "cache_read_input_tokens": 60, "output_tokens": 10}
    message = {"id": f"msg_{call_id}", "type": "message", "role": "assistant", "model": "stub"}
    so_far = usage | {"output_tokens": 1}
    stop = {"stop_reason": "tool_use" if call else "end_turn"}
    return [
        {
            "type": "message_start",
            "message": message | {"content": [], "usage": so_far},
        },
        {"type": "content_block_start", "index": 0, "content_block": block},
        {"type": "content_block_delta", "index": 0, "delta": delta},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": stop, "usage": usage},
        {"type": "message_stop"},
    ]


def read_responses(request):
    items = request["input"]
    said = [_text(item["content"]) for item in items if item.get("role") == "user"]
    return said, [_text(item["output"]) for item in items if "output" in item]


def answer_responses(call_id, call):
    content = [{"type": "output_text", "text": DONE}]
    item = {"type": "message", "role": "assistant", "content": content}
    if call and isinstance(call[1], str):
        item = {"type": "custom_tool_call", "call_id": call_id, "name": call[0], "input": call[1]}
    elif call:
        item = {"type": "function_call", "call_id": call_id, "name": call[0]}
        item["arguments"] = json.dumps(call[1])
    usage = {"input_tokens": 100, "output_tokens": 10, "total_tokens": 110}
    usage["input_tokens_details"] = {"cached_tokens": 60}
    usage["output_tokens_details"] = {"reasoning_tokens": 4}
    return [
        {"type": "response.created", "response": {"id": call_id}},
        {"type": "response.output_item.done", "item": item},
        {"type": "response.completed", "response": {"id": call_id, "usage": usage}},
    ]


def read_chat(request):
    def of(role):
        return [_text(each["content"]) for each in request["messages"] if each["role"] == role]

    return of("user"), of("tool")


def answer_chat(call_id, call):
    first = {"role": "assistant", "content": DONE}
    if call:
        function = {"name": call[0], "arguments": json.dumps(call[1])}
        calls = [{"index": 0, "id": call_id, "type": "function", "function": function}]
        first = {"role": "assistant", "tool_calls": calls}
    usage = {"prompt_tokens": 100, "completion_tokens": 10, "total_tokens": 110}
    usage["prompt_tokens_details"] = {"cached_tokens": 60}
    usage["completion_tokens_details"] = {"reasoning_tokens": 4}
    return [
        {"id": call_id, "choices": [{"index": 0, "delta": delta, "finish_reason": reason}]}
        | ({"usage": usage} if reason else {})
        for delta, reason in ((first, None), ({}, "tool_calls" if call else "stop"))
    ]


def read_gemini(request):
    parts = [
        part for each in request["contents"] if each["role"] == "user" for part in each["parts"]
    ]
    results = [part["functionResponse"]["response"] for part in parts if "functionResponse" in part]
    return [part["text"] for part in parts if "text" in part], list(map(_text, results))


def answer_gemini(call_id, call):
    part = {"functionCall": {"id": call_id, "name": call[0], "args": call[1]}} if call else None
    content = {"role": "model", "parts": [part or {"text": DONE}]}
    usage = {"promptTokenCount": 100, "cachedContentTokenCount": 60, "totalTokenCount": 110}
    usage |= {"candidatesTokenCount": 6, "thoughtsTokenCount": 4}
    return [{"candidates": [{"content": content, "finishReason": "STOP"}], "usageMetadata": usage}]


#: By the end of the request's path.
PROTOCOLS = {
    "/messages": (read_messages, answer_messages),
    "/responses": (read_responses, answer_responses),
    "/chat/completions": (read_chat, answer_chat),
    ":streamGenerateContent": (read_gemini, answer_gemini),
}
