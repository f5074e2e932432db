"""Real clients, each on its default settings but for the server's address and tracing: chat, stream, JSON and tools."""

import os

import openai
import pydantic
import pytest

from tests.server.openai.support import CHAT, EMBEDDER, call_to, scripted

TEXT = "Air scatters blue light."
THOUGHT = "<think>\nHm.\n</think>\n\n"


class Report(pydantic.BaseModel):
    city: str
    degrees: int


REPORT = Report(city="Oslo", degrees=7)


def weather(city: str) -> str:
    """Tells the weather in a city."""
    return f"Sleet in {city}."


def model_says(prompt):
    """What a good model would. It repeats the tool's result only once it has seen that after its own call."""
    if "Report!" in prompt:  # pydantic-ai asks for JSON through a tool.
        answer = call_to("final_result", REPORT.model_dump()) if "final_result" in prompt else REPORT.model_dump_json()
    elif "Weather?" in prompt:
        asked = call_to("weather", {"city": "Oslo"})
        answer = "Sleet." if f"{asked}<|im_end|>\n<|im_start|>tool\n{weather('Oslo')}" in prompt else asked
    else:
        answer = TEXT
    return THOUGHT + answer


@pytest.fixture(autouse=True)
def server(api, monkeypatch):
    for name in [*os.environ]:
        if name.startswith(("OPENAI_", "LANGCHAIN_", "LANGSMITH_", "LOGFIRE_", "OTEL_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("OPENAI_BASE_URL", api.url + "v1")
    monkeypatch.setenv("OPENAI_API_KEY", "unused")
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    with scripted(api, model_says):
        yield


def test_openai():
    client = openai.OpenAI()
    assert client.responses.create(model=CHAT, input="Why?").output_text == TEXT
    with client.responses.stream(model=CHAT, input="Why?") as stream:
        assert "".join(event.delta for event in stream if event.type == "response.output_text.delta") == TEXT
    assert client.responses.parse(model=CHAT, input="Report!", text_format=Report).output_parsed == REPORT

    class Place(pydantic.BaseModel):
        city: str

    items, tools = [{"role": "user", "content": "Weather?"}], [openai.pydantic_function_tool(Place, name="weather")]
    items += client.responses.parse(model=CHAT, input=items, tools=tools).output
    result = weather(items[-1].parsed_arguments.city)
    items.append({"type": "function_call_output", "call_id": items[-1].call_id, "output": result})
    assert client.responses.parse(model=CHAT, input=items, tools=tools).output_text == "Sleet."


@pytest.mark.parametrize("options", [{}, {"use_responses_api": True}], ids=["chat", "responses"])
def test_langchain(options):
    from langchain_core.tools import tool
    from langchain_openai import ChatOpenAI

    model, forecast = ChatOpenAI(model=CHAT, **options), tool(weather)
    assert model.invoke("Why?").text == "".join(chunk.text for chunk in model.stream("Why?")) == TEXT
    assert model.with_structured_output(Report).invoke("Report!") == REPORT
    model = model.bind_tools([forecast])
    first, *rest = model.stream("Weather?")
    for asked in model.invoke("Weather?"), sum(rest, first):
        assert model.invoke([("user", "Weather?"), asked, *map(forecast.invoke, asked.tool_calls)]).text == "Sleet."


def test_langchains_embeddings(api, monkeypatch):
    import tiktoken
    from langchain_openai import OpenAIEmbeddings

    # LangChain would download OpenAI's vocabulary. This one has only ids that the served model has too.
    ranks = {bytes([byte]): byte for byte in range(256)}
    encoding = tiktoken.Encoding("bytes", pat_str=".", mergeable_ranks=ranks, special_tokens={})
    for name in "encoding_for_model", "get_encoding":
        monkeypatch.setattr(tiktoken, name, lambda _: encoding)
    with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
        OpenAIEmbeddings(model=EMBEDDER).embed_query(TEXT)
    expected = [each.embedding for each in api.client.embeddings.create(model=EMBEDDER, input=[TEXT, "Sky"]).data]
    found = OpenAIEmbeddings(model=EMBEDDER, check_embedding_ctx_length=False).embed_documents([TEXT, "Sky"])
    assert found == [pytest.approx(each, abs=1e-5) for each in expected]


@pytest.mark.parametrize("provider", ["openai", "openai-chat"])
async def test_pydantic_ai(provider):
    from pydantic_ai import Agent, NativeOutput

    agent = Agent(f"{provider}:{CHAT}", system_prompt="Be brief.", instructions="Be kind.", tools=[weather])
    assert (await agent.run("Why?")).output == TEXT
    async with agent.run_stream("Why?") as stream:
        assert "".join([piece async for piece in stream.stream_text(delta=True)]) == TEXT
    for output_type in Report, NativeOutput(Report):
        assert (await agent.run("Report!", output_type=output_type)).output == REPORT
    assert (await agent.run("Weather?")).output == "Sleet."
    async with agent.run_stream("Weather?") as stream:
        assert await stream.get_output() == "Sleet."


async def test_the_agents_sdk():
    from agents import Agent, Runner, function_tool

    agent = Agent("Forecaster", instructions="Be brief.", model=f"openai/{CHAT}", tools=[function_tool(weather)])
    assert (await Runner.run(agent, "Why?")).final_output == TEXT
    assert (await Runner.run(agent.clone(output_type=Report), "Report!")).final_output == REPORT
    assert (await Runner.run(agent, "Weather?")).final_output == "Sleet."
    streamed = Runner.run_streamed(agent, "Weather?")
    events = [event.data async for event in streamed.stream_events() if event.type == "raw_response_event"]
    text = "".join(event.delta for event in events if event.type == "response.output_text.delta")
    assert text == streamed.final_output == "Sleet."
