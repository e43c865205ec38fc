"""Recording what a user's step computes, and replaying that computation on perturbed inputs."""
