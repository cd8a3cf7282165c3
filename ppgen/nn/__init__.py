"""Networks and the flow distribution."""

from ppgen.nn.flow import FlowDistribution

__all__ = ["FlowDistribution"]
