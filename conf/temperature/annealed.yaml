schedule: annealed
initial: ${.annealed_initial}
