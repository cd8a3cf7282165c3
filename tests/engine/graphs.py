from ppgen.engine.capture import capture_graph, record


def capture_function(function, inputs, device):
    """Return the graph of one call of `function`, and revert that call."""
    recording = record(function)
    recording.undo()
    return capture_graph(recording, inputs, device)
