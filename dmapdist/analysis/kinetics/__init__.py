"""Free energies, committors and the diffusion itself."""
