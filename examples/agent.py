"""An agent that answers with the help of two functions: python examples/agent.py [MODEL [QUESTION]]."""

import sys

import pyggml as gg


def weather(city: str) -> str:
    """Tells the weather in a city."""
    return f"It is raining in {city}."


def add(a: float, b: float) -> float:
    """Adds two numbers."""
    return a + b


source = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
question = sys.argv[2] if len(sys.argv) > 2 else "What is the weather in Paris?"
llm = gg.LLM(source, quantize="q8_0")
messages = [{"role": "user", "content": question}]

# So small a model must be told when to call, and then only repeats the result. Let a larger one choose: ["auto"] * 8.
for choice in ["required", "none"]:
    done = llm.chat(messages, tools=[weather, add], tool_choice=choice, temperature=0, max_tokens=200)
    messages.append(done.message)
    for call in done.tool_calls:
        try:
            result = call.run()
        except gg.ToolCallError as error:  # the model can read this, and try again
            result = str(error)
        print(f"[{call.name}({call.arguments}) gave {result!r}]")
        messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    if not done.tool_calls:
        break
print(done.text)
if done.finish_reason == "length":
    print("[cut off]")
