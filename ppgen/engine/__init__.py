"""Recording a Python computation as a graph, and running that graph on the fastest back end that agrees."""
