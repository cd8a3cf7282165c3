"""One transition of many HMC chains that share a leapfrog step count, so that one graph serves them all.

With several modes the chains target p(x) r(k | x), where r is the metric's responsibility of mode k, and
jump between modes by an affine map (Pompe, Holmes and Latuszynski 2020). The marginal of x stays p(x).
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ppgen.engine.kernel import compile_kernel
from ppgen.engine.policy import CompileMode
from ppgen.inference.mcmc.metric import Metric, sample_selector
from ppgen.storage import storable

#: Maps positions (chains, dim) to log densities (chains,) and gradients (chains, dim). Where the density is
#: zero or undefined it returns minus infinity.
ValueAndGrad = Callable[[Tensor], tuple[Tensor, Tensor]]

# Stan's threshold on the energy error, in nats.
_DIVERGENCE_THRESHOLD = 1000.0


@storable("ChainState")
@dataclass(frozen=True)
class ChainState:
    """Positions (chains, dim), with their log densities (chains,) and gradients (chains, dim)."""

    position: Tensor
    log_density: Tensor
    gradient: Tensor

    def update(self, mask: Tensor, other: "ChainState") -> "ChainState":
        """Merge two states, chain by chain.

        Args:
            mask: Shape (chains,).
            other: A state with the same shapes.

        Returns:
            `other` where `mask` is true, and this state elsewhere.
        """
        return ChainState(
            other.position.where(mask[:, None], self.position),
            other.log_density.where(mask, self.log_density),
            other.gradient.where(mask[:, None], self.gradient),
        )

    def select(self, indices: Tensor) -> "ChainState":
        """Gather chains.

        Args:
            indices: Chain indices of shape (count,), which may repeat.

        Returns:
            A state of `count` chains.
        """
        return ChainState(self.position[indices], self.log_density[indices], self.gradient[indices])


@dataclass(frozen=True)
class TransitionInfo:
    """Statistics of one transition, each of shape (chains,).

    Attributes:
        acceptance_rate: The Metropolis acceptance probability of the trajectory.
        energy: The Hamiltonian at the end of the transition.
        is_divergent: Whether the integrator was unstable.
        is_outside_support: Whether a stable trajectory ended where the density is zero.
    """

    acceptance_rate: Tensor
    energy: Tensor
    is_divergent: Tensor
    is_outside_support: Tensor


class HMC:
    """The transition kernel. It holds no state other than its compiled leapfrog step.

    Args:
        value_and_grad: The target.
        metric: An example, which fixes the shapes, the dtype and the device.
        chain_count: The number of chains.
        programs: Roots of the Python state that `value_and_grad` uses.
        compile: As in `ppgen.fit`.
    """

    def __init__(
        self,
        value_and_grad: ValueAndGrad,
        metric: Metric,
        chain_count: int,
        programs: Sequence[object] = (),
        compile: CompileMode = "auto",
    ) -> None:
        self._value_and_grad = value_and_grad
        position = metric.loc.new_zeros(chain_count, metric.loc.shape[1])
        selector = position.new_zeros(metric.mode_count, chain_count, 1)
        inputs = position, position, position[:, :1], selector, *vars(metric).values()
        self.leapfrog = compile_kernel(
            self._compute_leapfrog_step, inputs, programs=programs, compile=compile, carry_count=2
        )

    def init(self, position: Tensor, metric: Metric) -> ChainState:
        """Evaluate the target.

        Args:
            position: Shape (chains, dim).
            metric: Any metric of the kernel's shapes.

        Returns:
            The state at `position`.
        """
        zeros = torch.zeros_like(position)
        selector = zeros.new_zeros(metric.mode_count, len(position), 1)
        return self._integrate(position, zeros, zeros[:, :1], selector, metric, 1)[0]

    def step(
        self, state: ChainState, metric: Metric, step_size: Tensor, step_count: int
    ) -> tuple[ChainState, TransitionInfo]:
        """Take one transition, which leaves the target invariant for any arguments independent of `state`.

        Args:
            state: The chains.
            metric: The mass matrix of each mode.
            step_size: Each chain's leapfrog step size, of shape (chains,).
            step_count: The number of leapfrog steps.

        Returns:
            The next state, and the statistics of the trajectory.
        """
        if metric.mode_count > 1:
            state = self._jump_between_modes(state, metric)
        log_responsibilities = metric.compute_log_responsibilities(state.position)
        selector, step_size = sample_selector(log_responsibilities), step_size[:, None]

        # The kernel merges the two half steps of the momentum that lie between steps of the position.
        initial_momentum = torch.randn_like(state.position)
        momentum = initial_momentum.addcmul(
            step_size, metric.compute_force(state.gradient, selector), value=0.5
        )
        proposal, momentum = self._integrate(
            state.position, momentum, step_size, selector, metric, step_count
        )
        momentum = momentum.addcmul(step_size, metric.compute_force(proposal.gradient, selector), value=-0.5)

        initial_kinetic, kinetic = (0.5 * each.square().sum(-1) for each in (initial_momentum, momentum))
        initial_energy, energy = initial_kinetic - state.log_density, kinetic - proposal.log_density
        energy_error = (energy - initial_energy).nan_to_num(math.inf, math.inf)
        log_ratio = -energy_error
        if metric.mode_count > 1:
            change = metric.compute_log_responsibilities(proposal.position) - log_responsibilities
            log_ratio = log_ratio + (change * selector[..., 0]).sum(0)
        is_accepted = _sample_acceptance(log_ratio)

        is_outside_support = proposal.log_density.isinf() & (
            kinetic - initial_kinetic < _DIVERGENCE_THRESHOLD
        )
        return state.update(is_accepted, proposal), TransitionInfo(
            acceptance_rate=(-energy_error).clamp(max=0).exp(),
            energy=energy.where(is_accepted, initial_energy),
            is_divergent=(energy_error > _DIVERGENCE_THRESHOLD) & ~is_outside_support,
            is_outside_support=is_outside_support,
        )

    def _jump_between_modes(self, state: ChainState, metric: Metric) -> ChainState:
        """Propose the point with the same whitened coordinates in a mode drawn by weight."""
        whitened, log_abs_det = metric.whiten(state.position)
        log_weights = metric.log_weights[:, None].expand(-1, len(state.position))
        log_responsibilities = metric.compute_log_responsibilities(state.position)
        source, destination = sample_selector(log_responsibilities), sample_selector(log_weights)
        proposal = self.init(metric.unwhiten((whitened * source).sum(0), destination), metric)

        def compute_score(chains: ChainState, log_responsibilities: Tensor, selector: Tensor) -> Tensor:
            by_mode = log_responsibilities + log_abs_det - log_weights
            return chains.log_density + (by_mode * selector[..., 0]).sum(0)

        score = compute_score(proposal, metric.compute_log_responsibilities(proposal.position), destination)
        return state.update(
            _sample_acceptance(score - compute_score(state, log_responsibilities, source)), proposal
        )

    def _integrate(
        self,
        position: Tensor,
        momentum: Tensor,
        step_size: Tensor,
        selector: Tensor,
        metric: Metric,
        count: int,
    ) -> tuple[ChainState, Tensor]:
        inputs = position, momentum, step_size, selector, *vars(metric).values()
        position, momentum, log_density, gradient = self.leapfrog(*inputs, repeat=count)
        return ChainState(position, log_density, gradient), momentum

    def _compute_leapfrog_step(
        self, position: Tensor, momentum: Tensor, step_size: Tensor, selector: Tensor, *metric_tensors: Tensor
    ) -> tuple[Tensor, ...]:
        metric = Metric(*metric_tensors)
        position = position.addcmul(step_size, metric.compute_velocity(momentum, selector))
        # A diverged chain keeps its non-finite momentum, and the model sees only finite positions.
        log_density, gradient = self._value_and_grad(position.nan_to_num(0, 0, 0))
        momentum = momentum.addcmul(step_size, metric.compute_force(gradient, selector))
        return position, momentum, log_density, gradient


def _sample_acceptance(log_ratio: Tensor) -> Tensor:
    """The Metropolis test. A NaN ratio is rejected."""
    return torch.rand_like(log_ratio).log() < log_ratio
