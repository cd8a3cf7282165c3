"""Many-chain Hamiltonian Monte Carlo."""
