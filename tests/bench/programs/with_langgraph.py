import sys
import time
from typing import TypedDict

from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import END, START, StateGraph

count = int(sys.argv[2])


class State(TypedDict):
    done: int


graph = StateGraph(State)
graph.add_node("step", lambda state: {"done": state["done"] + 1})
graph.add_edge(START, "step")
graph.add_conditional_edges("step", lambda state: END if state["done"] == count else "step")

with SqliteSaver.from_conn_string("langgraph.sqlite") as saver:
    saver.setup()
    program = graph.compile(checkpointer=saver)
    config = {"configurable": {"thread_id": "bench"}, "recursion_limit": count + 10}
    start = time.perf_counter()
    program.invoke({"done": 0}, config, durability="sync")
    print(time.perf_counter() - start)
