"""A loop of tool calls in each SDK, as its users write one. This runs in the SDKs' own environment.

    python sdk_loops.py NAME URL KEY

It prints the arguments that the tool got and the last answer, for a whole reply and then for a stream.
"""

import asyncio
import json
import sys

NAME, URL, KEY = sys.argv[1:]
QUESTION = {"role": "user", "content": "What is the temperature in Paris right now?"}
ABOUT = "Get the current temperature in a city."
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "get_temperature", "description": ABOUT, "parameters": SCHEMA}
TURNS = range(4)
cities = []


def get_temperature(city: str) -> str:
    """Get the current temperature in a city.

    Args:
        city: The name of the city.
    """
    cities.append(city)
    return json.dumps({"city": city, "celsius": 23})


def anthropic_loop(stream):
    from anthropic import Anthropic

    client, messages = Anthropic(base_url=URL, api_key=KEY), [QUESTION]
    tools = [{"name": "get_temperature", "description": ABOUT, "input_schema": SCHEMA}]
    for _ in TURNS:
        request = {"model": client.models.list().data[0].id, "messages": messages, "tools": tools}
        counted = client.messages.count_tokens(**request).input_tokens
        request |= {"max_tokens": 100, "extra_body": {"temperature": 0}}
        if stream:
            with client.messages.stream(**request) as events:
                reply = events.get_final_message()
        else:
            reply = client.messages.create(**request)
        assert counted == reply.usage.input_tokens + reply.usage.cache_read_input_tokens
        if reply.stop_reason != "tool_use":
            return reply.content[0].text
        uses = [block for block in reply.content if block.type == "tool_use"]
        results = [
            {"type": "tool_result", "tool_use_id": use.id, "content": get_temperature(**use.input)} for use in uses
        ]
        messages += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]


def responses_loop(stream):
    from openai import OpenAI

    client, items = OpenAI(base_url=f"{URL}/v1", api_key=KEY), [QUESTION]
    for _ in TURNS:
        request = {"model": "granite", "input": items, "tools": [{"type": "function", **FUNCTION}]}
        counted = client.responses.input_tokens.count(**request).input_tokens
        request |= {"max_output_tokens": 100, "temperature": 0}
        if stream:
            with client.responses.stream(**request) as events:
                reply = events.get_final_response()
        else:
            reply = client.responses.create(**request)
        assert counted == reply.usage.input_tokens
        if not (calls := [item for item in reply.output if item.type == "function_call"]):
            return reply.output_text
        items += reply.output
        for call in calls:
            output = get_temperature(**json.loads(call.arguments))
            items.append({"type": "function_call_output", "call_id": call.call_id, "output": output})


def chat_loop(stream):
    from openai import OpenAI

    client, messages = OpenAI(base_url=f"{URL}/v1", api_key=KEY), [QUESTION]
    for _ in TURNS:
        request = {"model": "granite", "messages": messages, "tools": [{"type": "function", "function": FUNCTION}]}
        request |= {"max_tokens": 100, "temperature": 0}
        if stream:
            with client.chat.completions.stream(**request) as events:
                reply = events.get_final_completion().choices[0].message
        else:
            reply = client.chat.completions.create(**request).choices[0].message
        if not reply.tool_calls:
            return reply.content
        messages.append(reply)
        for call in reply.tool_calls:
            output = get_temperature(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": output})


def ollama_loop(stream):
    from ollama import Client

    client, messages = Client(URL, headers={"Authorization": f"Bearer {KEY}"}), [QUESTION]
    model = client.list().models[0].model
    assert "tools" in client.show(model).capabilities and client.ps().models[0].size > 10**8
    for _ in TURNS:
        options = {"temperature": 0, "num_predict": 100}
        reply = client.chat(model, messages, tools=[get_temperature], options=options, stream=stream)
        parts = [part.message for part in (reply if stream else [reply])]
        text, calls = (
            "".join(part.content for part in parts),
            [call for part in parts for call in part.tool_calls or ()],
        )
        if not calls:
            return text
        messages.append({"role": "assistant", "content": text, "tool_calls": calls})
        for function in (call.function for call in calls):
            messages.append(
                {"role": "tool", "tool_name": function.name, "content": get_temperature(**function.arguments)}
            )


def agents_loop(stream):
    from agents import Agent, ModelSettings, OpenAIResponsesModel, Runner, function_tool, set_tracing_disabled
    from openai import AsyncOpenAI

    async def run():
        set_tracing_disabled(True)
        async with AsyncOpenAI(base_url=f"{URL}/v1", api_key=KEY) as client:
            model, settings = OpenAIResponsesModel("granite", client), ModelSettings(temperature=0, max_tokens=100)
            agent = Agent(name="Weather", model=model, model_settings=settings, tools=[function_tool(get_temperature)])
            if not stream:
                return (await Runner.run(agent, QUESTION["content"], max_turns=len(TURNS))).final_output
            result = Runner.run_streamed(agent, QUESTION["content"], max_turns=len(TURNS))
            async for _ in result.stream_events():
                pass
            return result.final_output

    return asyncio.run(run())


answers = [globals()[f"{NAME}_loop"](stream) for stream in (False, True)]
print(json.dumps({"cities": cities, "answers": answers}))
